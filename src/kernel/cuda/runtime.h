// The CUDA runtime as the kernels use it: checked calls on MXNet's stream.
#pragma once

#include <cuda_runtime.h>

#include "kernel/device.h"
#include "kernel/error.h"
#include "kernel/workspace.h"

// Makes cuda::Run(job, device) the CUDA kernel for Job, in both float types.
#define MXOP_CUDA_KERNEL(Job)          \
  MXOP_CUDA_KERNEL_OF_TYPE(Job, float) \
  MXOP_CUDA_KERNEL_OF_TYPE(Job, double)

#define MXOP_CUDA_KERNEL_OF_TYPE(Job, T)                                   \
  template <>                                                              \
  void mxop::RunCudaKernel(const Job<gpu, T>& job, const Device& device) { \
    cuda::Check(cudaSetDevice(device.ordinal), "selecting the device");    \
    cuda::Run(job, device);                                                \
  }

namespace mxop::cuda {

inline std::string HowToRebuild() {
  return Text(
      ". mxop_ext was built with CUDA ", CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10,
      ". Rebuild it with `pip install .`, with CUDACXX set to the nvcc of your MXNet's CUDA "
      "version (CUDA 13 needs driver 580, and has dropped the V100 and older GPUs), and "
      "with your GPU among CUDAARCHS: see docs/install.md");
}

inline void Check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // If the runtime is shared, MXNet would take the error for its own.
  const bool wrong_build =
      status == cudaErrorInsufficientDriver || status == cudaErrorNoKernelImageForDevice ||
      status == cudaErrorInvalidDeviceFunction || status == cudaErrorUnsupportedPtxVersion;
  Fail("CUDA failed while ", action, ": ", cudaGetErrorString(status),
       wrong_build ? HowToRebuild() : "");
}

inline int Attribute(const Device& device, cudaDeviceAttr attribute) {
  int value = 0;
  Check(cudaDeviceGetAttribute(&value, attribute, device.ordinal), "asking about the GPU");
  return value;
}

inline cudaStream_t StreamOf(const Device& device) {
  return static_cast<cudaStream_t>(device.stream);
}

template <class T>
void SetBytes(const Device& device, T* memory, Index count, int byte) {
  if (count == 0) return;
  Check(cudaMemsetAsync(memory, byte, count * sizeof(T), StreamOf(device)), "clearing memory");
}

// Waits for the stream, and returns one value from the device's memory.
template <class T>
T Fetch(const Device& device, const T* value) {
  T copy;
  Check(cudaMemcpyAsync(&copy, value, sizeof(T), cudaMemcpyDeviceToHost, StreamOf(device)),
        "reading a result");
  Check(cudaStreamSynchronize(StreamOf(device)), "running a kernel");
  return copy;
}

// The lowest index that any thread has reported: how a kernel tells of a bad matrix. If that is not
// wanted, it does nothing, and nobody waits.
class FirstIndex {
 public:
  FirstIndex(Arena& arena, bool wanted)
      : wanted_(wanted), lowest_(arena.Take<unsigned long long>(1)) {}

  void Reset(const Device& device) const { SetBytes(device, lowest_, wanted_ ? 1 : 0, 0xff); }
  __device__ void Report(Index index) const {
    if (wanted_) atomicMin(lowest_, index);
  }

  // kNoIndex if nothing was reported.
  Index Read(const Device& device) const {
    const unsigned long long lowest = wanted_ ? Fetch(device, lowest_) : kNothing;
    return lowest == kNothing ? kNoIndex : static_cast<Index>(lowest);
  }

 private:
  static constexpr unsigned long long kNothing = ~0ull;
  bool wanted_;
  unsigned long long* lowest_;
};

}  // namespace mxop::cuda
