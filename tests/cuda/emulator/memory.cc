// Device memory. It is open only to its own device's kernels and copies, so other code that touches
// it faults, as it would with a GPU. Each block ends at a page that is always protected.
#include <sys/mman.h>

#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "devices.h"

namespace emulator {
namespace {

constexpr std::size_t kPage = 4096, kAlignment = 16;

struct Pages {
  char* begin;
  std::size_t bytes;  // Without the guard page.
  int device;
};

// In descending order, so that lower_bound finds the block of an address.
using Allocations = std::map<const void*, Pages, std::greater<>>;

std::mutex device_mutex;
// MXNet frees memory while the process's statics are destroyed.
Allocations& allocations = *new Allocations;
std::vector<Pages>& opened = *new std::vector<Pages>;

void Open(const Pages& pages) {
  mprotect(pages.begin, pages.bytes, PROT_READ | PROT_WRITE);
  opened.push_back(pages);
}

// Null for the host's memory.
const Pages* PagesOf(const void* memory) {
  const auto found = allocations.lower_bound(memory);
  if (found == allocations.end()) return nullptr;
  const Pages& pages = found->second;
  return std::less<const void*>()(memory, pages.begin + pages.bytes) ? &pages : nullptr;
}

}  // namespace

DeviceAccess::DeviceAccess() {
  device_mutex.lock();
  for (const auto& [memory, pages] : allocations) {
    if (pages.device == CurrentDevice()) Open(pages);
  }
}

DeviceAccess::DeviceAccess(const void* first, const void* second) {
  device_mutex.lock();
  for (const Pages* pages : {PagesOf(first), PagesOf(second)}) {
    if (pages != nullptr) Open(*pages);
  }
}

DeviceAccess::~DeviceAccess() {
  for (const Pages& pages : opened) mprotect(pages.begin, pages.bytes, PROT_NONE);
  opened.clear();
  device_mutex.unlock();
}

void* Allocate(std::size_t bytes) {
  const std::size_t aligned = (bytes + kAlignment - 1) / kAlignment * kAlignment;
  const std::size_t mapped = (aligned + kPage - 1) / kPage * kPage;
  void* begin = mmap(nullptr, mapped + kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (begin == MAP_FAILED) return nullptr;
  void* memory = static_cast<char*>(begin) + mapped - aligned;
  const std::lock_guard lock(device_mutex);
  allocations[memory] = {static_cast<char*>(begin), mapped, CurrentDevice()};
  return memory;
}

void Free(void* memory) {
  const std::lock_guard lock(device_mutex);
  if (const auto node = allocations.extract(memory))
    munmap(node.mapped().begin, node.mapped().bytes + kPage);
}

int DeviceOf(const void* memory) {
  const std::lock_guard lock(device_mutex);
  const Pages* pages = PagesOf(memory);
  return pages == nullptr ? -1 : pages->device;
}

}  // namespace emulator
