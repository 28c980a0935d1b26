// Linear algebra on small matrices, one in each SIMD lane: an element is a vector that holds the
// same position of several matrices. No lane ever reads another, so a NaN stays in its matrix.
// See kernel/cpu/batch.h for the interface that this shares with BlockAlgebra.
#pragma once

#include "kernel/broadcast.h"
#include "kernel/cpu/gemm.h"
#include "kernel/cpu/threads.h"
#include "kernel/workspace.h"

namespace mxop::MXOP_TARGET {

// Where each lane's matrix starts, in elements. Spare lanes repeat the last matrix.
template <class T>
using LaneOffsets = std::array<Index, kLanes<T>>;

template <class T>
struct LanePlaces {
  LanePlaces(const BatchAxes& axes, Range items) {
    // Within the fastest axis, a step finds the next.
    Offsets at;
    for (Index lane = 0, steps = 0; lane < kLanes<T>; ++lane, --steps) {
      if (lane < items.size() && steps > 0) {
        at = at.Moved(1, axes[0].strides);
      } else if (lane < items.size()) {
        const Index item = items.begin + lane;
        at = Locate(axes, item);
        steps = axes.empty() ? 1 : axes[0].size - (axes.size() == 1 ? item : item % axes[0].size);
      }
      left[lane] = at.left, right[lane] = at.right, target[lane] = at.target;
    }
  }

  LaneOffsets<T> left, right, target;
};

template <class T>
class LaneAlgebra {
 public:
  using Scalar = T;
  using Element = Vec<T>;
  using Lanes = Matrix<Vec<T>>;
  static constexpr Index kMatrices = kLanes<T>;
  static constexpr Index kThinnestSlice = 4;  // That a product is still efficient on.

  LaneAlgebra() = default;
  LaneAlgebra(Arena&, int /*threads*/, Index /*largest_size*/) {}

  // Contiguous, and padded to whole squares of the transposition.
  static Lanes Staging(Arena& arena, Index rows, Index cols) {
    return RowMajor(arena.Take<Vec<T>>(RoundUp(rows * cols, kLanes<T>)), rows, cols);
  }

  // Move dense matrices. Only the first `count` are written.
  static void Gather(const T* source, const LaneOffsets<T>& offsets, const Lanes& staging);
  static void Scatter(const Lanes& staging, T* target, const LaneOffsets<T>& offsets, Index count,
                      bool add);

  static Lanes Read(const Tensor<cpu, 3, T>& batch, Range items, const Lanes& staging) {
    Gather(batch.dptr_, OffsetsOf(items, staging), staging);
    return staging;
  }

  static void Put(const Lanes& staging, const Result<cpu, 3, T>& result, Range items) {
    if (!result.wanted()) return;
    Scatter(staging, result.data(), OffsetsOf(items, staging), items.size(), result.adds());
  }

  template <class Compute>
  static void Write(const Result<cpu, 3, T>& result, Range items, const Lanes& staging,
                    const Compute& compute) {
    if (!result.wanted()) return;
    compute(staging, false);
    Put(staging, result, items);
  }

  // Small matrices follow each other so closely that the hardware fetches them in time.
  static void Expect(const Lookahead&) {}

  template <class Value>
  static void Assign(const Lanes target, const Value& value) {
    for (Index i = 0; i < target.rows; ++i) {
      for (Index j = 0; j < target.cols; ++j) target.Row(i)[j] = value(i, j);
    }
  }

  template <class Condition>
  static bool MayHold(const Condition& condition) {
    return Any(condition());
  }

  static void Multiply(const Lanes& a, const Lanes& b, const Lanes& c, Update<T> update = {});
  static void Copy(const Lanes& source, const Lanes& target, Update<T> update = {});
  static void Solve(const Lanes& matrix, Triangle triangle, const Lanes& z);
  static void PermuteRows(const Lanes& order, bool inversely, const Lanes& source,
                          const Lanes& target);

 private:
  static LaneOffsets<T> OffsetsOf(Range items, const Lanes& staging) {
    LaneOffsets<T> offsets;
    for (Index lane = 0; lane < kLanes<T>; ++lane) {
      offsets[lane] = std::min(items.begin + lane, items.end - 1) * staging.rows * staging.cols;
    }
    return offsets;
  }
};

// Calls body(size), with a constant for the smallest sizes. Their loops then unroll, which would
// otherwise cost more than their arithmetic.
template <class Body>
MXOP_INLINE void WithSmallConstant(Index size, const Body& body) {
  size == 2   ? body(2)
  : size == 3 ? body(3)
  : size == 4 ? body(4)
  : size == 5 ? body(5)
  : size == 6 ? body(6)
              : body(size);
}

// Calls body(width, first) for pieces of [begin, end) of 4, 2 and 1. `width` is a compile-time
// constant, so that the body can keep that many vectors in registers.
template <class Body>
MXOP_INLINE void InRegisterBlocks(Index begin, Index end, const Body& body) {
  for (; begin + 4 <= end; begin += 4) body(std::integral_constant<int, 4>(), begin);
  if ((end - begin) & 2) body(std::integral_constant<int, 2>(), begin);
  if ((end - begin) & 1) body(std::integral_constant<int, 1>(), end - 1);
}

}  // namespace mxop::MXOP_TARGET
