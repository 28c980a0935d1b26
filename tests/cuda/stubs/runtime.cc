// The calls into NVIDIA's libraries whose results MXNet needs, on the emulator's GPUs. make.py adds
// all others, such as the launches of MXNet's own kernels, as functions that do nothing.
#include <cstdlib>
#include <cstring>

#include "devices.h"

using namespace emulator;

namespace {

constexpr int kSuccess = 0, kOutOfMemory = 2, kInvalidDevice = 101;

template <class T>
int Give(T* result, T value) {
  *result = value;
  return kSuccess;
}

int CopyRows(void* target, std::size_t target_pitch, const void* source, std::size_t source_pitch,
             std::size_t width, std::size_t rows) {
  const DeviceAccess access(target, source);
  for (std::size_t row = 0; row < rows && width > 0; ++row) {
    std::memmove(static_cast<char*>(target) + row * target_pitch,
                 static_cast<const char*>(source) + row * source_pitch, width);
  }
  return kSuccess;
}

int Copy(void* target, const void* source, std::size_t bytes) {
  return CopyRows(target, 0, source, 0, bytes, 1);
}

}  // namespace

extern "C" {

// Devices, streams and errors.

int cudaRuntimeGetVersion(int* version) { return Give(version, 11070); }
int cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }
int cudaGetDeviceCount(int* count) { return Give(count, kDeviceCount); }
int cudaGetDevice(int* device) { return Give(device, CurrentDevice()); }
int cudaSetDevice(int device) {
  return device < 0 || device >= kDeviceCount ? kInvalidDevice : Give(&CurrentDevice(), device);
}
int cudaStreamCreate(void** stream) { return Give(stream, NewStream()); }
int cudaGetLastError() { return ExchangeLastError(kSuccess); }
int cudaPeekAtLastError() { return LastError(); }
const char* cudaGetErrorString(int) { return "an error of the stub runtime"; }

int cudaGetDeviceProperties(void* properties, int) {
  constexpr std::size_t kLeastSize = 712;  // Of cudaDeviceProp, since CUDA 10.
  std::memset(properties, 0, kLeastSize);
  return kSuccess;
}

// As an A100.
int cudaDeviceGetAttribute(int* value, int attribute, int) {
  enum { kSharedBytes = 8, kProcessors = 16, kThreadsOfProcessor = 39, kMajor = 75, kMinor = 76 };
  switch (attribute) {
    case kSharedBytes:
      return Give(value, 48 << 10);
    case kProcessors:
      return Give(value, 108);
    case kThreadsOfProcessor:
      return Give(value, 2048);
    case kMajor:
      return Give(value, 8);
    case kMinor:
      return Give(value, 0);
    default:  // MXNet's other questions are about the limits of a block.
      return Give(value, 1024);
  }
}

// Memory.

int cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  *free = *total = std::size_t{40} << 30;
  return kSuccess;
}
int cudaMalloc(void** memory, std::size_t bytes) {
  *memory = Allocate(bytes);
  return *memory == nullptr ? kOutOfMemory : kSuccess;
}
int cudaFree(void* memory) {
  Free(memory);
  return kSuccess;
}
int cudaHostAlloc(void** memory, std::size_t bytes, unsigned) {
  return posix_memalign(memory, 256, bytes) == 0 ? kSuccess : kOutOfMemory;
}
int cudaFreeHost(void* memory) {
  std::free(memory);
  return kSuccess;
}

int cudaMemsetAsync(void* memory, int byte, std::size_t bytes, void*) {
  const DeviceAccess access(memory);
  if (bytes > 0) std::memset(memory, byte, bytes);
  return kSuccess;
}
int cudaMemcpy(void* target, const void* source, std::size_t bytes, int) {
  return Copy(target, source, bytes);
}
int cudaMemcpyAsync(void* target, const void* source, std::size_t bytes, int, void*) {
  return Copy(target, source, bytes);
}
int cudaMemcpyPeerAsync(void* target, int, const void* source, int, std::size_t bytes, void*) {
  return Copy(target, source, bytes);
}
int cudaMemcpy2DAsync(void* target, std::size_t target_pitch, const void* source,
                      std::size_t source_pitch, std::size_t width, std::size_t rows, int, void*) {
  return CopyRows(target, target_pitch, source, source_pitch, width, rows);
}

// MXNet allocates by these sizes, for Dropout and for the kernels that it fuses.

std::size_t cudnnGetVersion() { return 8500; }
int cudnnDropoutGetStatesSize(void*, std::size_t* bytes) { return Give<std::size_t>(bytes, 1024); }
int cudnnDropoutGetReserveSpaceSize(void*, std::size_t* bytes) {
  return Give<std::size_t>(bytes, 4);
}
int nvrtcGetProgramLogSize(void*, std::size_t* bytes) { return Give<std::size_t>(bytes, 1); }
int nvrtcGetPTXSize(void*, std::size_t* bytes) { return Give<std::size_t>(bytes, 1); }
int nvrtcGetLoweredName(void*, const char* name, const char** lowered) {
  return Give(lowered, name);
}

}  // extern "C"
