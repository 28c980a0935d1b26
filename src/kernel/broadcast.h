// The walk over batch axes that broadcast, for a job with two operands and a target.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "kernel/matrix.h"
#include "kernel/switch_sizes.h"

namespace mxop {

struct Offsets {
  Index left = 0, right = 0, target = 0;

  MXOP_SHARED Offsets Moved(Index steps, const Offsets& strides) const {
    return {left + steps * strides.left, right + steps * strides.right,
            target + steps * strides.target};
  }
  bool operator==(const Offsets& other) const {
    return left == other.left && right == other.right && target == other.target;
  }
};

struct BatchAxis {
  Index size;
  Offsets strides;  // Zero for an array that is broadcast along this axis.
};

// The fastest first.
using BatchAxes = std::vector<BatchAxis>;

// Adds the next slower axis, or lengthens the last one if this goes on where that ends.
inline void Append(BatchAxes& axes, const BatchAxis& axis) {
  if (axis.size == 1) return;
  if (!axes.empty() && axis.strides == Offsets().Moved(axes.back().size, axes.back().strides)) {
    axes.back().size *= axis.size;
  } else {
    axes.push_back(axis);
  }
}

inline Index ItemCount(const BatchAxes& axes) {
  Index count = 1;
  for (const BatchAxis& axis : axes) count *= axis.size;
  return count;
}

// `Axes` is any range of BatchAxis.
MXOP_ON_EITHER_SIDE
template <class Axes>
MXOP_SHARED Offsets Locate(const Axes& axes, Index item, Offsets offsets = {}) {
  for (const BatchAxis& axis : axes) {
    if (item < axis.size) return offsets.Moved(item, axis.strides);  // Saves a division.
    offsets = offsets.Moved(item % axis.size, axis.strides);
    item /= axis.size;
  }
  return offsets;
}

// Thin matrices along one batch axis that all meet the same operand, and are therefore copied side
// by side, a few hundred columns at a time. By default there are none.
class Stacks {
 public:
  Stacks() = default;

  // Makes axes[index] the fastest, with a position for each stack. A matrix has `cols` columns, and
  // `copied` elements are copied for each of them.
  Stacks(BatchAxes& axes, std::size_t index, Index cols, Index copied) : axis_(axes[index]) {
    // As deep as a block of the GEMM, or as much as L1 holds. An odd number of cache lines keeps
    // the rows of a stack in different cache sets.
    const Index wanted = std::max<Index>(256, 4096 / copied);
    height_ = std::min(axis_.size, (wanted / cols / 16 | 1) * 16);
    axes.erase(axes.begin() + index);
    axes.insert(axes.begin(),
                {CeilDiv(axis_.size, height_), Offsets().Moved(height_, axis_.strides)});
  }

  // Whether the copies cost less than going over the `shared` elements again for each matrix.
  static bool Pay(const BatchAxis& axis, Index cols, Index copied, Index shared) {
    constexpr Index kCall = 128;  // Elements that are copied in the time of a call.
    return axis.size >= kShortestStack && cols < kNarrowestUnstacked &&
           cols * copied <= 2 * shared + kCall;
  }

  Index height() const { return height_; }
  // From one matrix of a stack to the next.
  const Offsets& strides() const { return axis_.strides; }
  // How many matrices the stack at this item of the axes has.
  Index HeightAt(Index item) const {
    if (height_ == 1) return 1;
    return std::min(height_, axis_.size - item % CeilDiv(axis_.size, height_) * height_);
  }

 private:
  BatchAxis axis_{1, {}};
  Index height_ = 1;
};

// Lays `count` matrices, which are `stride` elements apart, side by side in `buffer`: first all of
// their first columns, and so on. Calls pair(part of the matrices, its place in the buffer), which
// may copy either way, and returns the buffer as a row-major matrix.
MXOP_ON_EITHER_SIDE
template <class T, class Pair>
MXOP_SHARED Matrix<T> SideBySide(const Matrix<T>& first, Index stride, Index count, T* buffer,
                                 const Pair& pair) {
  const Matrix<T> all = RowMajor(buffer, first.rows, first.cols * count);
  if (count == 1) {
    pair(first, all);
  } else if (first.IsDenseRowMajor()) {  // Then this is one transposition.
    const Index elements = first.rows * first.cols;
    pair(Matrix<T>{first.data, elements, count, 1, stride}, RowMajor(buffer, elements, count));
  } else {
    for (Index j = 0; j < first.cols; ++j) {
      pair(Matrix<T>{&first(0, j), first.rows, count, first.row_stride, stride},
           all.Cols(j * count, count));
    }
  }
  return all;
}

}  // namespace mxop
