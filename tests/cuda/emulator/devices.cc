#include "devices.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <thread>

namespace emulator {
namespace {

struct Stream {
  int device;
  std::thread::id owner;
};

std::mutex streams_mutex;
// MXNet's threads still run while the process's statics are destroyed.
std::deque<Stream>& streams = *new std::deque<Stream>;

constexpr int kKinds = static_cast<int>(Event::kKinds);
std::atomic<long> counts[kDeviceCount][kKinds];
std::atomic<int> planted_failures[kKinds], last_error;
std::atomic<bool> skips_work;

}  // namespace

void Stop(const char* message) {
  std::fprintf(stderr, "CUDA emulator: %s\n", message);
  std::_Exit(3);
}

int& CurrentDevice() {
  thread_local int device = 0;
  return device;
}

int ExchangeLastError(int status) { return last_error.exchange(status); }

int LastError() { return last_error; }

void* NewStream() {
  const std::lock_guard lock(streams_mutex);
  return &streams.emplace_back(Stream{CurrentDevice(), std::this_thread::get_id()});
}

int Note(Event event) {
  ++counts[CurrentDevice()][static_cast<int>(event)];
  return planted_failures[static_cast<int>(event)].exchange(0);
}

void RequireInPlace(const void* stream, std::initializer_list<const void*> memory) {
  const std::lock_guard lock(streams_mutex);
  if (streams.empty()) return;
  const Stream* known = nullptr;
  for (const Stream& each : streams) known = &each == stream ? &each : known;
  if (known == nullptr) Stop("the stream is not one of the host's");
  if (known->device != CurrentDevice()) Stop("the stream's device is not the current one");
  if (known->owner != std::this_thread::get_id()) Stop("the stream is another thread's");
  for (const void* address : memory) {
    if (DeviceOf(address) != CurrentDevice()) Stop("the memory is not the current device's");
  }
}

bool SkipsWork() { return skips_work; }

// For ../controls.py.
extern "C" {
long mxop_emulator_count(int device, int event) { return counts[device][event]; }
void mxop_emulator_fail_next(int event, int status) { planted_failures[event] = status; }
int mxop_emulator_exchange_last_error(int status) { return ExchangeLastError(status); }
void mxop_emulator_skip_work(int skip) { skips_work = skip != 0; }
}

}  // namespace emulator
