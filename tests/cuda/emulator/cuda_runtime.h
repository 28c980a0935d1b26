// Stands in for NVIDIA's header, so that the C++ compiler builds the unchanged .cu files and the
// CPU runs them, one fiber for each CUDA thread. It has only what the kernels use.
//
// It stops the process at a launch that a GPU would refuse, at a barrier or shuffle that not all
// threads reach, at work on the wrong stream or device, and when host code touches memory from
// cudaMalloc. ASan sees shared memory at its
// exact size, and TSan sees only the ordering that CUDA promises. Setting MXOP_EMULATOR_REVERSE
// runs blocks, warps and lanes backwards, and MXOP_EMULATOR_GENERATION makes it a Pascal (6) or a
// Turing (7) in place of an A100 (8).
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "devices.h"

#define CUDART_VERSION 11070

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(...)

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

enum cudaError_t {
  cudaSuccess,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInsufficientDriver = 35,
  cudaErrorInvalidDeviceFunction = 98,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorUnsupportedPtxVersion = 222
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice = 1, cudaMemcpyDeviceToHost };
using cudaStream_t = struct CUstream_st*;

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaMalloc(void** memory, std::size_t bytes);
cudaError_t cudaFree(void* memory);
cudaError_t cudaMemsetAsync(void* memory, int byte, std::size_t bytes, cudaStream_t);
cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t bytes, cudaMemcpyKind,
                            cudaStream_t);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaStreamSynchronize(cudaStream_t);

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8 };
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor = 75,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = 97
};
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const char* const chosen = std::getenv("MXOP_EMULATOR_GENERATION");
  const int major = chosen == nullptr ? 8 : std::atoi(chosen);
  const int shared_kib = major >= 8 ? 163 : major == 7 ? 64 : 48;
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? major : shared_kib << 10;
  return cudaSuccess;
}

namespace emulator {

struct Place {
  dim3 thread, block, block_size, grid_size;
};
const Place& CurrentPlace();
char* SharedMemory();

// Gigabytes would take hours here, so a test can have a batch split sooner.
inline long long ScratchLimit(long long usual) {
  const char* const chosen = std::getenv("MXOP_EMULATOR_SCRATCH_BYTES");
  return chosen == nullptr ? usual : std::atoll(chosen);
}

// Returns the status, and keeps an error for cudaGetLastError.
cudaError_t Report(int status);

// `function` tells kernels apart.
cudaError_t AllowSharedBytes(const void* function, int bytes);
cudaError_t RunGrid(const void* function, dim3 grid, dim3 block, std::size_t shared_bytes,
                    void (*run)(const void*), const void* context);
void SyncBlock();
// These wait for the warp. Only the first orders its memory.
void SyncWarp(unsigned mask);
std::uint64_t ShuffleXor(unsigned mask, std::uint64_t word, int lane_mask);
unsigned Ballot(unsigned mask, bool vote);

template <class... Parameters, std::size_t... kPlaces>
void Call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<kPlaces...>) {
  kernel(*static_cast<const Parameters*>(arguments[kPlaces])...);
}

template <class... Parameters>
void Call(void (*kernel)(Parameters...), void** arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel's arguments may take 4 KiB");
  Call(kernel, arguments, std::index_sequence_for<Parameters...>());
}

template <class T, class Combine>
T AtomicUpdate(T* place, Combine combine) {
  T old = __atomic_load_n(place, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(place, &old, combine(old), true, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED)) {
  }
  return old;
}

}  // namespace emulator

template <class... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...), cudaFuncAttribute, int bytes) {
  return emulator::AllowSharedBytes(reinterpret_cast<const void*>(kernel), bytes);
}

// With CUDA 11's signature, from which a function's type cannot be deduced.
template <class Kernel>
cudaError_t cudaLaunchKernel(const Kernel* kernel, dim3 grid, dim3 block, void** arguments,
                             std::size_t shared_bytes, cudaStream_t stream) {
  emulator::RequireInPlace(stream);
  if (const int failure = emulator::Note(emulator::Event::kLaunch))
    return emulator::Report(failure);
  const auto call = [&] { emulator::Call(kernel, arguments); };
  const auto run = [](const void* context) { (*static_cast<decltype(call)*>(context))(); };
  return emulator::RunGrid(reinterpret_cast<const void*>(kernel), grid, block, shared_bytes, run,
                           &call);
}

#define threadIdx (emulator::CurrentPlace().thread)
#define blockIdx (emulator::CurrentPlace().block)
#define blockDim (emulator::CurrentPlace().block_size)
#define gridDim (emulator::CurrentPlace().grid_size)

inline void __syncthreads() { emulator::SyncBlock(); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::SyncWarp(mask); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  std::uint64_t word = 0;
  std::memcpy(&word, &value, sizeof(T));
  word = emulator::ShuffleXor(mask, word, lane_mask);
  std::memcpy(&value, &word, sizeof(T));
  return value;
}

inline unsigned __ballot_sync(unsigned mask, bool vote) { return emulator::Ballot(mask, vote); }

inline int atomicAdd(int* place, int value) {
  return __atomic_fetch_add(place, value, __ATOMIC_RELAXED);
}
inline int atomicMax(int* place, int value) {
  return emulator::AtomicUpdate(place, [=](int old) { return old > value ? old : value; });
}
inline unsigned long long atomicMin(unsigned long long* place, unsigned long long value) {
  return emulator::AtomicUpdate(place,
                                [=](unsigned long long old) { return old < value ? old : value; });
}
