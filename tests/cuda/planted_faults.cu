// Kernels with one fault each, for test_emulator.py. `planted_faults NAME` runs the faulty kernel,
// and `planted_faults NAME fixed` the same kernel with its fault mended.
#include <cublas_v2.h>
#include <cusolverDn.h>

#include <cstdio>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "kernel/cuda/launch.h"
#include "kernel/cuda/rows.h"

namespace mxop::cuda {
namespace {

const Device kDevice{};
constexpr Grid kTwoWarps{2 * kWarpSize, kMostBlocks, 2 * kWarpSize * sizeof(int)};

__device__ int* SharedInts() { return reinterpret_cast<int*>(SharedMemory() + kReduceBytes); }

void GlobalOverflow(bool fixed) {
  std::vector<int> memory(100);
  ForEach<Thread>(kDevice, fixed ? 100 : 101,
                  [data = memory.data()](Thread, Index i) { data[i] = 1; });
}

void SharedOverflow(bool fixed) {
  ForEach<Thread>(
      kDevice, 64, [=](Thread, Index i) { SharedInts()[fixed ? i : i + 1] = 1; }, kTwoWarps);
}

void MisalignedLoad(bool fixed) {
  std::vector<float> memory(8);
  ForEach<Thread>(kDevice, 1, [=, data = memory.data()](Thread, Index) {
    data[0] = fixed ? Load(data + 1)[0] : (*reinterpret_cast<const Pack<float>*>(data + 1))[0];
  });
}

// Each thread reads what the thread `distance` away wrote.
template <class Sync>
void Exchange(int distance, Sync sync) {
  std::vector<int> memory(64);
  ForEach<Thread>(
      kDevice, 64,
      [=, data = memory.data()](Thread, Index i) {
        SharedInts()[i] = 1;
        sync();
        data[i] = SharedInts()[i ^ distance];
      },
      kTwoWarps);
}

void MissingBlockBarrier(bool fixed) {
  Exchange(kWarpSize, [=] { fixed ? __syncthreads() : __syncwarp(); });
}

// A shuffle waits for the warp, but does not order its memory.
void MissingWarpBarrier(bool fixed) {
  Exchange(1, [=] { fixed ? __syncwarp() : void(Sum(Warp(), 1)); });
}

void MissingAtomic(bool fixed) {
  std::vector<int> memory(1);
  ForEach<Block>(kDevice, 2, [=, total = memory.data()](Block block, Index) {
    if (block.rank() == 0) fixed ? atomicAdd(total, 1) : ++*total;
  });
}

void DivergentBarrier(bool fixed) {
  ForEach<Block>(kDevice, 1, [=](Block block, Index) {
    if (fixed || block.rank() < 100) block.Sync();
  });
}

void TooMuchSharedMemory(bool fixed) {
  ForEach<Block>(kDevice, 1, [](Block, Index) {}, {1, 1, fixed ? 1 << 17 : 1 << 18});
}

// More items than the largest grid has teams.
void GridWithoutALoop(bool fixed) {
  constexpr Index kItems = kMostBlocks + 100;
  std::vector<int> memory(kItems);
  ForEach<Thread>(kDevice, kItems,
                  [=, data = memory.data()](Thread, Index i) { ++data[fixed ? i : blockIdx.x]; },
                  {1});
  Require(memory == std::vector<int>(kItems, 1), "items were left out");
}

void HostReadsDeviceMemory(bool fixed) {
  void* memory = nullptr;
  Check(cudaMalloc(&memory, sizeof(int)), "allocating");
  const int* value = static_cast<int*>(memory);
  std::printf("%d\n", fixed ? Fetch(kDevice, value) : *value);
}

// (2 x 3) times (3 x 1), column-major, where A is stored transposed.
void MultiplyStoredTransposed(cublasOperation_t operation, int leading) {
  const float a[] = {1, 2, 3, 4, 5, 6}, b[] = {1, 10, 100}, one = 1, zero = 0;
  float c[2] = {};
  cublasHandle_t handle = nullptr;
  cublasCreate(&handle);
  const auto status =
      cublasGemmEx(handle, operation, CUBLAS_OP_N, 2, 1, 3, &one, a, CUDA_R_32F, leading, b,
                   CUDA_R_32F, 3, &zero, c, CUDA_R_32F, 2, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  Require(status == CUBLAS_STATUS_SUCCESS, "cuBLAS status ", status);
  Require(c[0] == 321 && c[1] == 654, "wrong product");
}

void WrongLeadingDimension(bool fixed) { MultiplyStoredTransposed(CUBLAS_OP_T, fixed ? 3 : 2); }

void SwappedTranspose(bool fixed) {
  fixed ? MultiplyStoredTransposed(CUBLAS_OP_T, 3) : MultiplyStoredTransposed(CUBLAS_OP_N, 2);
}

// One of two GPUs as a worker of MXNet's has it: current, with a stream and some memory.
struct Worker {
  explicit Worker(int ordinal) {
    Check(cudaSetDevice(device.ordinal = ordinal), "selecting the device");
    device.stream = emulator::NewStream();
    Check(cudaMalloc(reinterpret_cast<void**>(&memory), 2 * sizeof(float)), "allocating");
    cublasCreate(&handle);
    cublasSetStream(handle, StreamOf(device));
  }

  Device device{};
  float* memory = nullptr;
  cublasHandle_t handle = nullptr;
};

void WriteOne(const Device& device, float* memory) {
  ForEach<Thread>(device, 1, [=](Thread, Index) { *memory = 1; });
}

void MultiplyOne(cublasHandle_t handle, const float* operands, float* result) {
  const float one = 1;
  cublasGemmEx(handle, CUBLAS_OP_N, CUBLAS_OP_N, 1, 1, 1, &one, operands, CUDA_R_32F, 1, operands,
               CUDA_R_32F, 1, &one, result, CUDA_R_32F, 1, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

void DefaultStream(bool fixed) {
  const Worker own(0);
  WriteOne(fixed ? own.device : kDevice, own.memory);
}

void OtherDeviceIsCurrent(bool fixed) {
  const Worker other(0), own(1);
  Fetch((fixed ? own : other).device, (fixed ? own : other).memory);
}

void OtherThreadsStream(bool fixed) {
  const Worker first(0);
  std::thread([&] { WriteOne((fixed ? Worker(0) : first).device, first.memory); }).join();
}

void KernelOnOtherMemory(bool fixed) {
  const Worker other(0), own(1);
  WriteOne(own.device, (fixed ? own : other).memory);
}

void MemsetOnOtherMemory(bool fixed) {
  const Worker other(0), own(1);
  SetBytes(own.device, (fixed ? own : other).memory, 1, 0);
}

void OtherDevicesHandle(bool fixed) {
  const Worker other(0), own(1);
  MultiplyOne((fixed ? own : other).handle, own.memory, own.memory + 1);
}

void HandleWithoutStream(bool fixed) {
  const Worker own(0);
  if (!fixed) cublasSetStream(own.handle, nullptr);
  MultiplyOne(own.handle, own.memory, own.memory + 1);
}

void ProductOfHostMemory(bool fixed) {
  const Worker own(0);
  const float on_host = 1;
  MultiplyOne(own.handle, fixed ? own.memory : &on_host, own.memory + 1);
}

// The QR of a 2 x 1 matrix, through a handle that may be another GPU's or lack its stream.
void FactoriseOne(int handles_device, bool sets_stream, int missing_work) {
  cusolverDnHandle_t handle = nullptr;
  Check(cudaSetDevice(handles_device), "selecting the device");
  cusolverDnCreate(&handle);
  const Worker own(0);
  if (sets_stream) cusolverDnSetStream(handle, StreamOf(own.device));
  int size = 0;
  cusolverDnSgeqrf_bufferSize(handle, 2, 1, own.memory, 2, &size);
  void* memory = nullptr;
  Check(cudaMalloc(&memory, (size + 2) * sizeof(float)), "allocating");
  float* const tau = static_cast<float*>(memory) + 1;
  const auto status = cusolverDnSgeqrf(handle, 2, 1, own.memory, 2, tau, tau + 1,
                                       size - missing_work, static_cast<int*>(memory));
  Require(status == CUSOLVER_STATUS_SUCCESS, "cuSOLVER status ", status);
}

const std::map<std::string, void (*)(bool)> kFaults = {
    {"global_overflow", GlobalOverflow},
    {"shared_overflow", SharedOverflow},
    {"misaligned_load", MisalignedLoad},
    {"missing_block_barrier", MissingBlockBarrier},
    {"missing_warp_barrier", MissingWarpBarrier},
    {"missing_atomic", MissingAtomic},
    {"divergent_barrier", DivergentBarrier},
    {"too_much_shared_memory", TooMuchSharedMemory},
    {"grid_without_a_loop", GridWithoutALoop},
    {"host_reads_device_memory", HostReadsDeviceMemory},
    {"wrong_leading_dimension", WrongLeadingDimension},
    {"swapped_transpose", SwappedTranspose},
    {"default_stream", DefaultStream},
    {"other_device_is_current", OtherDeviceIsCurrent},
    {"other_threads_stream", OtherThreadsStream},
    {"kernel_on_other_memory", KernelOnOtherMemory},
    {"memset_on_other_memory", MemsetOnOtherMemory},
    {"other_devices_handle", OtherDevicesHandle},
    {"handle_without_stream", HandleWithoutStream},
    {"product_of_host_memory", ProductOfHostMemory},
    {"other_devices_solver", [](bool fixed) { FactoriseOne(fixed ? 0 : 1, true, 0); }},
    {"solver_without_stream", [](bool fixed) { FactoriseOne(0, fixed, 0); }},
    {"short_solver_workspace", [](bool fixed) { FactoriseOne(0, true, fixed ? 0 : 1); }},
};

}  // namespace
}  // namespace mxop::cuda

int main(int count, char** arguments) { mxop::cuda::kFaults.at(arguments[1])(count > 2); }
