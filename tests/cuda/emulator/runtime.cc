// The calls of cuda_runtime.h other than launches. Each is done when it returns.
#include "cuda_runtime.h"

namespace emulator {

cudaError_t Report(int status) {
  if (status != cudaSuccess) ExchangeLastError(status);
  return static_cast<cudaError_t>(status);
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaGetLastError() { return static_cast<cudaError_t>(ExchangeLastError(cudaSuccess)); }

const char* cudaGetErrorString(cudaError_t status) {
  switch (status) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorInsufficientDriver:
      return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorNoKernelImageForDevice:
      return "no kernel image is available for execution on the device";
    default:
      return "unrecognized error code";
  }
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDeviceCount) Stop("there is no such device");
  CurrentDevice() = device;
  return Report(Note(Event::kSelection));
}

cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  *memory = Allocate(bytes);
  return Report(*memory == nullptr ? cudaErrorMemoryAllocation : cudaSuccess);
}

cudaError_t cudaFree(void* memory) {
  Free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int byte, std::size_t bytes, cudaStream_t stream) {
  RequireInPlace(stream, {memory});
  if (const int failure = Note(Event::kMemset)) return Report(failure);
  if (SkipsWork()) return cudaSuccess;
  const DeviceAccess access(memory);
  std::memset(memory, byte, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t bytes,
                            cudaMemcpyKind kind, cudaStream_t stream) {
  RequireInPlace(stream, {kind == cudaMemcpyHostToDevice ? target : source});
  if (const int failure = Note(Event::kCopy)) return Report(failure);
  const DeviceAccess access(target, source);
  std::memcpy(target, source, bytes);
  // No kernel has written a finding. All ones say that there is no bad label or matrix.
  if (SkipsWork() && kind == cudaMemcpyDeviceToHost) std::memset(target, 0xff, bytes);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  RequireInPlace(stream);
  return Report(Note(Event::kWait));
}
