// Runs a grid: a block at a time, and within it each warp as far ahead of the others as it can get.
//
// This file is compiled without TSan's instrumentation, since its state is not the kernel's. It
// tells TSan of exactly the orderings that CUDA promises: launches, __syncthreads and __syncwarp.
// Even and odd blocks run on two separate sets of fibers, so races between blocks show too.
#include <cstdlib>
#include <map>
#include <string>

#ifdef MXOP_TSAN
#include <sanitizer/tsan_interface.h>
#endif

#include "cuda_runtime.h"
#include "fiber.h"

namespace emulator {
namespace {

constexpr unsigned kWarpSize = 32, kMostThreads = 1024;
constexpr std::size_t kSharedWithoutAsking = 48 << 10;

#ifdef MXOP_TSAN
void Release(void* token) { __tsan_release(token); }
void Acquire(void* token) { __tsan_acquire(token); }
#else
void Release(void*) {}
void Acquire(void*) {}
#endif

// Rounds alternate between two sets of slots, so that a lane that is one round ahead does not
// overwrite what a slower one has yet to read.
struct Barrier {
  unsigned arrived = 0, round = 0;
  std::uint64_t tokens[2], words[2][kWarpSize];
};

struct CudaThread {
  Fiber fiber;
  const Barrier* waiting_at;
  unsigned waiting_in_round;
  bool done;

  bool Runnable() const {
    return !done && (waiting_at == nullptr || waiting_at->round != waiting_in_round);
  }
};

struct Crew {
  CudaThread threads[kMostThreads];
  Barrier block, warps[kMostThreads / kWarpSize];
  char* shared;
  std::uint64_t start_token, finish_token;
};

Crew crews[2];
Crew* crew;
Place place;
void (*kernel)(const void*);
const void* kernel_context;
std::uint64_t launch_token;
std::map<const void*, std::size_t> allowed_shared_bytes;

[[noreturn]] void StopInBlock(const char* message) {
  Stop((message + (" (block " + std::to_string(place.block.x) + ")")).c_str());
}

void ThreadMain() {
  Crew& own_crew = *crew;
  CudaThread& self = own_crew.threads[place.thread.x];
  for (;; self.fiber.Suspend()) {
    Acquire(&launch_token);
    Acquire(&own_crew.start_token);
    kernel(kernel_context);
    Release(&own_crew.finish_token);
    self.done = true;
  }
}

// Returns the set of slots that the round used.
unsigned Wait(Barrier& barrier, unsigned members, bool fence) {
  CudaThread& self = crew->threads[place.thread.x];
  const unsigned round = barrier.round;
  if (fence) Release(&barrier.tokens[round % 2]);
  if (++barrier.arrived == members) barrier.arrived = 0, ++barrier.round;
  self.waiting_at = &barrier;
  self.waiting_in_round = round;
  self.fiber.Suspend();
  if (fence) Acquire(&barrier.tokens[round % 2]);
  return round % 2;
}

// Returns every lane's word.
const std::uint64_t* ExchangeInWarp(unsigned mask, std::uint64_t word, bool fence) {
  if (mask != ~0u) StopInBlock("only whole warps are emulated");
  Barrier& warp = crew->warps[place.thread.x / kWarpSize];
  warp.words[warp.round % 2][place.thread.x % kWarpSize] = word;
  return warp.words[Wait(warp, kWarpSize, fence)];
}

// Returns whether any lane made progress.
bool RunWarpOnce(unsigned warp, bool reverse, unsigned& unfinished) {
  bool progressed = false;
  for (unsigned i = 0; i < kWarpSize; ++i) {
    const unsigned index = warp * kWarpSize + (reverse ? kWarpSize - 1 - i : i);
    CudaThread& thread = crew->threads[index];
    if (index >= place.block_size.x || !thread.Runnable()) continue;
    place.thread.x = index;
    thread.waiting_at = nullptr;
    thread.fiber.Resume(ThreadMain);
    unfinished -= thread.done;
    progressed = true;
  }
  return progressed;
}

void RunBlock(bool reverse) {
  unsigned unfinished = place.block_size.x;
  const unsigned warps = (unfinished + kWarpSize - 1) / kWarpSize;
  for (unsigned i = 0; i < unfinished; ++i) crew->threads[i].done = false;
  while (unfinished > 0) {
    bool progressed = false;
    for (unsigned i = 0; i < warps; ++i) {
      while (RunWarpOnce(reverse ? warps - 1 - i : i, reverse, unfinished)) progressed = true;
    }
    if (!progressed) StopInBlock("deadlock: not every thread reaches the same barrier or shuffle");
  }
}

// A crew's next block reuses its stacks and its shared memory, so it must follow the last one. A
// helper fiber passes that on: through the scheduler, it would order the two crews as well.
Fiber ushers[2];
void UsherMain() {
  Crew& own_crew = *crew;
  Fiber& self = ushers[crew - crews];
  for (;; self.Suspend()) {
    Acquire(&own_crew.finish_token);
    Release(&own_crew.start_token);
  }
}

}  // namespace

const Place& CurrentPlace() { return place; }

char* SharedMemory() { return crew->shared; }

void SyncBlock() { Wait(crew->block, place.block_size.x, true); }

void SyncWarp(unsigned mask) { ExchangeInWarp(mask, 0, true); }

std::uint64_t ShuffleXor(unsigned mask, std::uint64_t word, int lane_mask) {
  const unsigned source = (place.thread.x ^ lane_mask) % kWarpSize;
  return ExchangeInWarp(mask, word, false)[source];
}

unsigned Ballot(unsigned mask, bool vote) {
  const std::uint64_t* votes = ExchangeInWarp(mask, vote, false);
  unsigned bits = 0;
  for (unsigned lane = 0; lane < kWarpSize; ++lane)
    bits |= static_cast<unsigned>(votes[lane]) << lane;
  return bits;
}

cudaError_t AllowSharedBytes(const void* function, int bytes) {
  int most = 0;
  cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0);
  if (bytes > most) return Report(cudaErrorInvalidConfiguration);
  const DeviceAccess access;
  allowed_shared_bytes[function] = bytes;
  return cudaSuccess;
}

cudaError_t RunGrid(const void* function, dim3 grid, dim3 block, std::size_t shared_bytes,
                    void (*run)(const void*), const void* context) {
  if (grid.y * grid.z * block.y * block.z != 1) Stop("only one-dimensional launches are emulated");
  const DeviceAccess access = SkipsWork() ? DeviceAccess(nullptr) : DeviceAccess();
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > kMostThreads ||
      shared_bytes > std::max(kSharedWithoutAsking, allowed_shared_bytes[function])) {
    return Report(cudaErrorInvalidConfiguration);
  }
  if (SkipsWork()) return cudaSuccess;
  const bool reverse = std::getenv("MXOP_EMULATOR_REVERSE") != nullptr;
  kernel = run;
  kernel_context = context;
  place = {0, 0, block, grid};
  for (Crew& each : crews) each.shared = static_cast<char*>(std::malloc(shared_bytes));
  Release(&launch_token);
  for (unsigned i = 0; i < grid.x; ++i) {
    place.block.x = reverse ? grid.x - 1 - i : i;
    crew = &crews[i % 2];
    // NaN, so that reading before writing shows. A call to memset would be seen by TSan.
    for (std::size_t byte = 0; byte + 4 <= shared_bytes; byte += 4) {
      *reinterpret_cast<volatile std::uint32_t*>(crew->shared + byte) = ~0u;
    }
    RunBlock(reverse);
    ushers[i % 2].Resume(UsherMain);
  }
  for (Crew& each : crews) {
    Acquire(&each.finish_token);
    std::free(each.shared);
  }
  return cudaSuccess;
}

}  // namespace emulator
