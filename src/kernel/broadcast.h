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

// Neighbours along one batch axis that are taken together. By default each matrix is alone.
class Groups {
 public:
  Groups() = default;

  // Makes axes[index] the fastest, with a position for each group of up to `size`.
  Groups(BatchAxes& axes, std::size_t index, Index size)
      : axis_(axes[index]), size_(std::min(size, axis_.size)) {
    axes.erase(axes.begin() + index);
    axes.insert(axes.begin(), {CeilDiv(axis_.size, size_), Offsets().Moved(size_, axis_.strides)});
  }

  Index size() const { return size_; }
  // Of the group at this item of the axes.
  Index SizeAt(Index item) const {
    if (size_ == 1) return 1;
    return std::min(size_, axis_.size - item % CeilDiv(axis_.size, size_) * size_);
  }
  // From one matrix of a group to the next.
  const Offsets& strides() const { return axis_.strides; }

 private:
  BatchAxis axis_{1, {}};
  Index size_ = 1;
};

// Groups thin matrices that all meet the same operand, to be copied side by side into one "stack".
// They lie along the first axis that suits. A matrix has `cols` columns, and `copied` elements are
// copied for each. That must cost less than going over `shared` elements for each matrix.
template <class Suits>
Groups FindStacks(BatchAxes& axes, Index cols, Index copied, Index shared, const Suits& suits) {
  if (cols == 0 || cols >= kNarrowestUnstacked || cols * copied > 2 * shared + kCopiesInACall)
    return {};
  for (std::size_t i = 0; i < axes.size(); ++i) {
    if (axes[i].size < kShortestStack || !suits(axes[i].strides)) continue;
    // As deep as a block of the GEMM, or as much as L1 holds. An odd number of cache lines keeps
    // the rows of a stack in different cache sets.
    const Index wanted = std::max<Index>(256, 4096 / copied);
    return {axes, i, (wanted / cols / 16 | 1) * 16};
  }
  return {};
}

// Groups of up to `most` along the longest axis that suits, if one does.
template <class Suits>
Groups AlongLongest(BatchAxes& axes, Index most, const Suits& suits) {
  const auto length = [&](const BatchAxis& axis) { return suits(axis.strides) ? axis.size : 0; };
  const auto longest =
      std::max_element(axes.begin(), axes.end(),
                       [&](const auto& a, const auto& b) { return length(a) < length(b); });
  if (longest == axes.end() || length(*longest) < 2 || most < 2) return {};
  return {axes, static_cast<std::size_t>(longest - axes.begin()), most};
}

inline bool SharesLeft(const Offsets& strides) { return strides.left == 0; }

// Matrices side by side in a buffer: first all of their first columns, and so on.
template <class T>
struct Stack {
  Matrix<T> all;  // The buffer.
  // A part of the matrices and its place in the buffer, to be copied either way. There are `parts`
  // of each, an item_stride apart: just one for dense row-major matrices.
  Matrix<T> part, place;
  Index parts = 1;
};

// For `count` matrices that are `stride` elements apart.
template <class T>
MXOP_SHARED Stack<T> SideBySide(const Matrix<T>& first, Index stride, Index count, T* buffer) {
  const Matrix<T> all = RowMajor(buffer, first.rows, first.cols * count);
  if (count == 1) return {all, first, all};
  if (first.IsDenseRowMajor()) {  // Then this is one transposition.
    const Index elements = first.rows * first.cols;
    return {all, {first.data, elements, count, 1, stride}, RowMajor(buffer, elements, count)};
  }
  return {all,
          {first.data, first.rows, count, first.row_stride, stride, first.col_stride},
          {buffer, first.rows, count, all.row_stride, 1, count},
          first.cols};
}

}  // namespace mxop
