// Teams: the threads that work on one item together. A team is one Thread, a Warp or a Block, and
// code that is written for a team serves all three.
//
//   rank(), kSize     this thread's place in the team
//   Sync()            waits for the team, and makes its writes visible to it
//   Reduce(value, f)  combines all members' values in a fixed order, and gives each the result.
//                     It does not make writes visible.
//   Part              the smaller team that takes a piece of the item, such as a column
//
// All members must reach each Sync and Reduce.
#pragma once

#include <cmath>

#include "kernel/cuda/runtime.h"

// Goes before a loop over an array that must stay in registers.
#ifdef __CUDACC__
#define MXOP_UNROLL _Pragma("unroll")
#else
#define MXOP_UNROLL
#endif

namespace mxop::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = ~0u;

// The block's shared memory. It starts with a slot for each warp, for Block::Reduce.
inline constexpr Index kReduceBytes = kWarpSize * 8;
__device__ inline char* SharedMemory() {
#ifdef __CUDACC__
  extern __shared__ double shared_memory[];
  return reinterpret_cast<char*>(shared_memory);
#else
  return emulator::SharedMemory();
#endif
}

// The rest of it, which is the kernel's own.
template <class T>
__device__ T* SharedScratch() {
  return reinterpret_cast<T*>(SharedMemory() + kReduceBytes);
}

// Cuts one team's scratch memory into pieces. Without memory it only measures.
template <class T>
class TeamArena {
 public:
  MXOP_SHARED explicit TeamArena(T* memory = nullptr) : memory_(memory) {}

  template <class U>
  MXOP_SHARED U* Take(Index count) {
    static_assert(alignof(U) <= alignof(T));
    T* piece = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += CeilDiv(count * sizeof(U), sizeof(T));
    return reinterpret_cast<U*>(piece);
  }

  // An odd stride puts the elements of a column into different banks of shared memory.
  template <class U>
  MXOP_SHARED Matrix<U> TakeMatrix(Index rows, Index cols) {
    return {Take<U>(rows * (cols | 1)), rows, cols, cols | 1, 1};
  }

  MXOP_SHARED Index used() const { return used_; }

 private:
  T* memory_;
  Index used_ = 0;
};

struct Thread {
  using Part = Thread;
  static constexpr int kSize = 1;

  __device__ int rank() const { return 0; }
  __device__ void Sync() const {}
  template <class T, class Combine>
  __device__ T Reduce(T value, Combine) const {
    return value;
  }
};

struct Warp {
  using Part = Thread;
  static constexpr int kSize = kWarpSize;

  __device__ int rank() const { return threadIdx.x % kSize; }
  __device__ void Sync() const { __syncwarp(); }
  // `combine` must be commutative, so that every lane gets the same bits.
  template <class T, class Combine>
  __device__ T Reduce(T value, Combine combine) const {
    for (int distance = kSize / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
  }
};

struct Block {
  using Part = Warp;
  static constexpr int kSize = 256;

  __device__ int rank() const { return threadIdx.x; }
  __device__ void Sync() const { __syncthreads(); }
  template <class T, class Combine>
  __device__ T Reduce(T value, Combine combine) const {
    T* slots = reinterpret_cast<T*>(SharedMemory());
    value = Warp().Reduce(value, combine);
    if (Warp().rank() == 0) slots[rank() / kWarpSize] = value;
    Sync();
    value = slots[0];
    for (int warp = 1; warp < kSize / kWarpSize; ++warp) value = combine(value, slots[warp]);
    Sync();  // Before the next reduction overwrites the slots.
    return value;
  }
};

template <class Team, class T>
__device__ T Sum(const Team& team, T value) {
  return team.Reduce(value, [](T a, T b) { return a + b; });
}

// For these two, no value may be NaN.
template <class Team, class T>
__device__ T Max(const Team& team, T value) {
  return team.Reduce(value, [](T a, T b) { return a > b ? a : b; });
}

template <class Team, class T>
__device__ T Min(const Team& team, T value) {
  return team.Reduce(value, [](T a, T b) { return a < b ? a : b; });
}

// Calls body(i) for each i in [begin, end). Member r gets begin + r, and every kSize-th after it.
template <class Team, class Body>
__device__ void Spread(const Team& team, Index begin, Index end, Body body) {
  for (Index i = begin + team.rank(); i < end; i += Team::kSize) body(i);
}

// Calls body(row, col) for each element of a matrix, with neighbouring members on one row.
template <class Team, class Body>
__device__ void SpreadMatrix(const Team& team, Index rows, Index cols, Body body) {
  if (rows == 0 || cols == 0) return;
  // Steps instead of a division for each element, which a GPU has no instruction for.
  const int width = cols > Team::kSize ? Team::kSize + 1 : static_cast<int>(cols);
  const int row_step = Team::kSize / width, col_step = Team::kSize % width;
  for (Index row = team.rank() / width, col = team.rank() % width; row < rows;) {
    body(row, col);
    row += row_step;
    col += col_step;
    if (col >= cols) col -= cols, ++row;
  }
}

// Calls body(part, i) for each i in [begin, end), on the team's parts.
template <class Team, class Body>
__device__ void SpreadOverParts(const Team& team, Index begin, Index end, Body body) {
  using Part = typename Team::Part;
  for (Index i = begin + team.rank() / Part::kSize; i < end; i += Team::kSize / Part::kSize) {
    body(Part(), i);
  }
}

}  // namespace mxop::cuda
