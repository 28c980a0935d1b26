// numpy.matmul. For C = A B the gradients are A' = C' B^T and B' = A^T C', each summed over the
// batch axes along which its operand was broadcast. All three are one job, a BatchedProduct.
//
// Second order: with H and J the gradients of A' and B', C' gets H B + A J, A gets C' J^T and B
// gets H^T C'. The last two are the backward pass again, with H and J in place of A and B.
#pragma once

#include <cmath>
#include <vector>

#include "kernel/matrix.h"
#include "kernel/workspace.h"

namespace mxop {

// The first matrix of a batch. Its type may be float32 in a product that is computed in float64.
struct Operand {
  void* data;
  DType type;
  Index rows, cols;
  Index row_stride, col_stride;

  MXOP_SHARED Operand Transposed() const {
    return {data, type, cols, rows, col_stride, row_stride};
  }

  // The matrix that starts `offset` elements further on.
  template <class T>
  MXOP_SHARED Matrix<T> At(Index offset) const {
    return {static_cast<T*>(data) + offset, rows, cols, row_stride, col_stride};
  }
};

// In elements.
struct Offsets {
  Index left = 0, right = 0, target = 0;
};

struct BatchAxis {
  Index size;
  Offsets strides;  // Zero for an operand that is broadcast along this axis.

  // Whether this axis goes on where `count` steps of these sizes end.
  bool Continues(Index count, Index left, Index right, Index target) const {
    return strides.left == count * left && strides.right == count * right &&
           strides.target == count * target;
  }
};

// `Axes` is any range of BatchAxis, the fastest first.
MXOP_ON_EITHER_SIDE
template <class Axes>
MXOP_SHARED Offsets Locate(const Axes& axes, Index item, Offsets offsets = {}) {
  for (const BatchAxis& axis : axes) {
    const Index position = item % axis.size;
    item /= axis.size;
    offsets.left += position * axis.strides.left;
    offsets.right += position * axis.strides.right;
    offsets.target += position * axis.strides.target;
  }
  return offsets;
}

inline Index ItemCount(const std::vector<BatchAxis>& axes) {
  Index count = 1;
  for (const BatchAxis& axis : axes) count *= axis.size;
  return count;
}

// For each position along the kept axes: target = the sum along the summed axes of left * right.
struct ProductPlan {
  Operand left, right, target;
  bool add;
  std::vector<BatchAxis> kept, summed;

  bool MixesTypes() const { return left.type != right.type || left.type != target.type; }

  // Takes the next slower batch axis. Where the strides allow, it becomes part of the axis before
  // it or of the matrices themselves, since fewer and larger products are faster.
  void AddAxis(BatchAxis axis, bool is_summed) {
    if (axis.size == 0) left.cols = right.rows = 0;  // A sum of no terms is an empty product.
    if (axis.size <= 1) return;
    // Mixed types are converted a matrix at a time, so their matrices must stay small.
    const bool foldable = !MixesTypes();
    std::vector<BatchAxis>& axes = is_summed ? summed : kept;
    if (foldable && is_summed && axis.Continues(left.cols, left.col_stride, right.row_stride, 0)) {
      left.cols = right.rows *= axis.size;
    } else if (foldable && !is_summed &&
               axis.Continues(left.rows, left.row_stride, 0, target.row_stride)) {
      left.rows = target.rows *= axis.size;
    } else if (foldable && !is_summed &&
               axis.Continues(right.cols, 0, right.col_stride, target.col_stride)) {
      right.cols = target.cols *= axis.size;
    } else if (!axes.empty() &&
               axis.Continues(axes.back().size, axes.back().strides.left, axes.back().strides.right,
                              axes.back().strides.target)) {
      axes.back().size *= axis.size;
    } else {
      axes.push_back(axis);
    }
  }
};

// Room for one matrix of each operand that is narrower than T, in that operand's layout, and for a
// partial sum.
template <class T>
struct ProductBuffers {
  // Without `one_at_a_time`, a product stands for several, whose partial sums would not fit.
  ProductBuffers(Arena& arena, const ProductPlan& plan, bool one_at_a_time = true)
      : terms(ItemCount(plan.summed)),
        run(terms > 64 && one_at_a_time ? static_cast<Index>(std::sqrt(terms)) : terms),
        left(For(plan.left, plan.left.type != kDTypeOf<T>, arena)),
        right(For(plan.right, plan.right.type != kDTypeOf<T>, arena)),
        target(For(plan.target, plan.target.type != kDTypeOf<T>, arena)),
        partial(For(plan.target, run < terms, arena)) {}

  static Matrix<T> For(const Operand& operand, bool needed, Arena& arena) {
    T* buffer = arena.Take<T>(needed ? operand.rows * operand.cols : 0);
    return {buffer, operand.rows, operand.cols, operand.row_stride, operand.col_stride};
  }

  // Many terms are summed in runs, so that the rounding error grows only with their number's root.
  Index terms, run;
  Matrix<T> left, right, target, partial;
};

// Computes the target's matrix at `start`, a product at a time. `copy(from, to, update)` converts
// between the types, and `multiply(a, b, c, update)` works in T. There must be at least one term.
template <class T, class Copy, class Multiply>
void SumProducts(const ProductPlan& plan, Offsets start, const ProductBuffers<T>& buffers,
                 const Copy& copy, const Multiply& multiply) {
  const auto widened = [&](const Operand& operand, Index offset, const Matrix<T>& buffer) {
    if (operand.type == kDTypeOf<T>) return operand.At<T>(offset);
    copy(operand.At<float>(offset), buffer, Update<float>{});
    return buffer;
  };
  const bool narrow = plan.target.type != kDTypeOf<T>;
  const Matrix<T> target = narrow ? buffers.target : plan.target.At<T>(start.target);
  for (Index first = 0; first < buffers.terms; first += buffers.run) {
    for (Index term = first; term < std::min(buffers.terms, first + buffers.run); ++term) {
      const Offsets at = Locate(plan.summed, term, start);
      const Matrix<T> left = widened(plan.left, at.left, buffers.left);
      const Matrix<T> right = widened(plan.right, at.right, buffers.right);
      multiply(left, right, first == 0 ? target : buffers.partial,
               Update<T>::AddIf(term > first || (first == 0 && plan.add && !narrow)));
    }
    if (first > 0) copy(buffers.partial, target, Update<T>::Add());
  }
  if (narrow) copy(target, plan.target.At<float>(start.target), Update<T>::AddIf(plan.add));
}

// The target is not empty, and no summed axis is.
template <class Xpu, class T>
struct BatchedProduct {
  const ProductPlan* plan;
};

}  // namespace mxop
