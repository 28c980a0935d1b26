// Runs a blocked algorithm over a batch of large matrices. Each of its steps takes all of them at
// once, so the number of calls does not depend on the batch.
#pragma once

#include "kernel/cuda/algebra.h"
#include "kernel/switch_sizes.h"

namespace mxop::cuda {

inline bool IsTooLargeForTeams(Index rows, Index cols) {
  return rows * cols > kLargestInTeams * kLargestInTeams;
}

// Cuts scratch memory for a run of `count` matrices. What it returns is the first one's, and the
// others' follow.
class RunArena {
 public:
  RunArena(Arena& arena, Index count) : arena_(arena), count_(count) {}

  template <class T>
  T* Take(Index size) {
    return arena_.Take<T>(count_ * size);
  }

  // cuBLAS's fastest kernels want rows that start 16 bytes apart.
  template <class T>
  static Index StrideFor(Index cols) {
    return RoundUp(cols, Pack<T>::kSize);
  }

  template <class T>
  Matrix<T> TakeMatrix(Index rows, Index cols) {
    const Index stride = StrideFor<T>(cols);
    return {Take<T>(rows * stride), rows, cols, stride, 1, rows * stride};
  }

  // For what the run needs only once.
  Arena& shared() { return arena_; }

 private:
  Arena& arena_;
  Index count_;
};

// This only keeps a huge batch from running out of memory: by then a call takes a hundred times as
// long as its launch.
inline Index MostScratchBytes() {
  constexpr Index kMost = Index{2} << 30;
#ifdef __CUDACC__
  return kMost;
#else
  return emulator::ScratchLimit(kMost);
#endif
}

// How many matrices go at once, if each needs layout(run_arena).
template <class Layout>
Index LongestRun(const Layout& layout) {
  Arena measure;
  RunArena one(measure, 1);
  layout(one);
  return std::max<Index>(1, MostScratchBytes() / std::max<Index>(measure.used(), 1));
}

template <class Layout>
auto CarveRun(const Device& device, Index count, const Layout& layout) {
  return CarveWorkspace(device, [&](Arena& arena) {
    RunArena run(arena, count);
    return layout(run);
  });
}

// Calls body(algebra, first_item, scratch) for each run, and returns the scratch.
template <class T, class Layout, class Body>
auto InRuns(const Device& device, Index matrices, const Layout& layout, const Body& body) {
  const Index run = std::min(matrices, LongestRun(layout));
  const auto scratch = CarveRun(device, run, layout);
  for (Index first = 0; first < matrices; first += run) {
    body(DeviceAlgebra<T>{device, std::min(run, matrices - first)}, first, scratch);
  }
  return scratch;
}

// A panel is a few columns, which one block factorises by itself. It is made narrower if it then
// fits into shared memory.
struct Panels {
  static constexpr Index kWidest = 32;

  // For `cols` columns of this length.
  Panels(const Device& device, Index length, Index cols, Index element_bytes)
      : width(std::clamp<Index>(cols, 1, +kWidest)) {
    constexpr Index kNarrowest = 8, kAligned = 4;
    const Index most = MostSharedBytes(device);
    const Index column_bytes = (length + 1) * element_bytes;
    // One more row and column, for an odd stride whichever way the panel lies.
    const Index fitting = most / column_bytes - 1;
    if (fitting < width && fitting >= kNarrowest) width = fitting / kAligned * kAligned;
    shared_bytes = width <= fitting ? (width + 1) * column_bytes : 0;
  }

  // Calls body(team, item) for each matrix of the algebra.
  template <class T, class Body>
  void ForEach(const DeviceAlgebra<T>& algebra, Body body) const {
    cuda::ForEach<Block>(algebra.device, algebra.count,
                         [=] __device__(Block team, Index item) {
                           body(team, item);
                           team.Sync();  // Before the next matrix takes over the shared memory.
                         },
                         {1, kMostBlocks, shared_bytes});
  }

  // Where to work on a panel that lies at `home`.
  template <class T>
  __device__ Matrix<T> Place(const Matrix<T>& home) const {
    if (shared_bytes == 0) return home;
    return {SharedScratch<T>(), home.rows, home.cols, home.cols | 1, 1};
  }

  Index width, shared_bytes;
};

}  // namespace mxop::cuda
