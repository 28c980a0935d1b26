// Cuts a kernel's scratch buffers out of the device's one block of workspace.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "kernel/device.h"
#include "kernel/matrix.h"

namespace mxop {

#ifdef __SANITIZE_ADDRESS__
// So that reading before writing shows. Weak, since a build whose memory is a GPU's needs its own.
[[gnu::weak]] void FillWithNan(void* memory, std::size_t bytes) {
  std::memset(memory, 0xff, bytes);
}
#endif

class Arena {
 public:
  // Without memory, an arena only measures.
  explicit Arena(void* memory = nullptr) : memory_(static_cast<char*>(memory)) {}

  template <class T>
  T* Take(Index count) {
    const Index bytes = count * sizeof(T);
    char* piece = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += RoundUp(bytes, kCacheLine) + kGuardBytes;
#ifdef __SANITIZE_ADDRESS__
    if (piece != nullptr) {
      ASAN_UNPOISON_MEMORY_REGION(piece, bytes);
      FillWithNan(piece, bytes);
    }
#endif
    return reinterpret_cast<T*>(piece);
  }

  // A row-major matrix whose rows start on cache lines, an odd number of lines apart: the elements
  // of a column then fall into different cache sets.
  template <class T>
  Matrix<T> TakeMatrix(Index rows, Index cols) {
    constexpr Index kLine = kCacheLine / sizeof(T);
    const Index stride = (CeilDiv(cols, kLine) | 1) * kLine;
    return {Take<T>(rows * stride), rows, cols, stride, 1};
  }

  Index used() const { return used_; }

 private:
  static constexpr Index kCacheLine = 64;
#ifdef __SANITIZE_ADDRESS__
  static constexpr Index kGuardBytes = 4 * kCacheLine;
#else
  static constexpr Index kGuardBytes = 0;
#endif

  char* memory_;
  Index used_ = 0;
};

// Returns layout(arena). `layout` runs twice: once to measure, and once on the real memory.
template <class Layout>
auto CarveWorkspace(const Device& device, Layout layout) {
  Arena measure;
  layout(measure);
  void* memory = device.workspace(std::max<Index>(measure.used(), 1));
#ifdef __SANITIZE_ADDRESS__
  ASAN_POISON_MEMORY_REGION(memory, measure.used());  // The host layer lifts this afterwards.
#endif
  Arena arena(memory);
  return layout(arena);
}

// One layout(arena) for each of `count` threads.
template <class Layout>
auto ForEachThread(Arena& arena, int count, Layout layout) {
  std::vector<decltype(layout(arena))> pieces;
  pieces.reserve(count);
  for (int thread = 0; thread < count; ++thread) pieces.push_back(layout(arena));
  return pieces;
}

}  // namespace mxop
