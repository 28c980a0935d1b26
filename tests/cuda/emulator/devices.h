// The emulated GPUs: their memory, their streams, and what has been asked of them.
//
// No name here is CUDA's, so that ../stubs/runtime.cc can give MXNet the same GPUs under those.
#pragma once

#include <cstddef>
#include <initializer_list>

namespace emulator {

inline constexpr int kDeviceCount = 2;

// Ends the process at something that a GPU would not allow.
[[noreturn]] void Stop(const char* message);

// Each thread has its own.
int& CurrentDevice();
// CUDA keeps one for each thread. A single one lets a test see that of MXNet's worker.
int ExchangeLastError(int status);
int LastError();

// On the current device, and filled with zeros. Null if there is no room.
void* Allocate(std::size_t bytes);
void Free(void* memory);
// -1 for the host's memory.
int DeviceOf(const void* memory);

// Of the current device, and for this thread alone, as each of MXNet's workers has one.
void* NewStream();

// While one exists, some device memory can be touched, and no other host thread is on any device.
class DeviceAccess {
 public:
  // All of the current device's.
  DeviceAccess();
  // Only the blocks of these addresses, which is much quicker. They may also be the host's.
  explicit DeviceAccess(const void* first, const void* second = nullptr);
  ~DeviceAccess();
  DeviceAccess(const DeviceAccess&) = delete;
  DeviceAccess& operator=(const DeviceAccess&) = delete;
};

// The kinds of the kernels' calls, in the order of ../controls.py. MXNet's own are not among them.
enum class Event {
  kSelection,
  kLaunch,
  kProduct,
  kTensorCoreProduct,  // Also a kProduct.
  kUnalignedProduct,   // A kTensorCoreProduct that misses the alignment for full speed.
  kMemset,
  kCopy,
  kWait,
  kHandle,
  kFactorisation,
  kSolverHandle,
  kKinds
};

// Counts the event. Returns 0, or the status with which a test wants it to fail.
int Note(Event event);

// Once a host has made a stream, work must go to this thread's stream of the current device, and
// `memory` must be that device's.
void RequireInPlace(const void* stream, std::initializer_list<const void*> memory = {});

// Whether the calls are only counted. Memory then stays untouched: protecting a large block that
// has pages would slow every later launch.
bool SkipsWork();

}  // namespace emulator
