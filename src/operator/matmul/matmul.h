// numpy.matmul. For C = A B the gradients are A' = C' B^T and B' = A^T C', each summed over the
// batch axes along which its operand was broadcast. All three are one job, a BatchedProduct.
//
// Second order: with H and J the gradients of A' and B', C' gets H B + A J, A gets C' J^T and B
// gets H^T C'. The last two are the backward pass again, with H and J in place of A and B.
#pragma once

#include <cmath>

#include "kernel/broadcast.h"
#include "kernel/workspace.h"

namespace mxop {

// For each position along the kept axes, the target is updated with the sum along the summed axes
// of left * right. The three matrices are those at the first position.
template <class T>
struct ProductPlan {
  Matrix<T> left, right, target;
  Update<T> update;
  BatchAxes kept = {}, summed = {};
  // Along the first summed axis: stacks in depth. Along the first kept one: either stacks in
  // columns, or products that the GEMM repeats.
  Groups in_depth = {}, in_columns = {}, repeated = {};

  // Takes the next slower batch axis. Where the strides allow, it becomes part of the matrices
  // themselves, since fewer and larger products are faster.
  void AddAxis(const BatchAxis& axis, bool is_summed) {
    if (axis.size == 0) left.cols = right.rows = 0;  // A sum of no terms is an empty product.
    if (axis.size <= 1) return;
    const Offsets step = axis.strides;
    const bool folded =
        is_summed         ? Fold(axis.size, {&left, step.left, false}, {&right, step.right, true})
        : step.right == 0 ? Fold(axis.size, {&left, step.left, true}, {&target, step.target, true})
                          : step.left == 0 && Fold(axis.size, {&right, step.right, false},
                                                   {&target, step.target, false});
    if (!folded) Append(is_summed ? summed : kept, axis);
  }

  // The same products, as target^T = right^T left^T.
  void Transpose() {
    left = std::exchange(right, left.Transposed()).Transposed();
    target = target.Transposed();
    for (BatchAxes* axes : {&kept, &summed}) {
      for (BatchAxis& axis : *axes) std::swap(axis.strides.left, axis.strides.right);
    }
  }

  // Each of these folds one more axis by copies, and returns whether that pays for any.
  bool StackInDepth() {
    in_depth = FindStacks(summed, left.cols, left.rows + right.cols, target.rows * target.cols,
                          [](const Offsets&) { return true; });
    return in_depth.size() > 1;
  }
  bool StackInColumns() {
    in_columns =
        FindStacks(kept, right.cols, left.rows + left.cols, left.rows * left.cols, SharesLeft);
    return in_columns.size() > 1;
  }

 private:
  struct Growth {
    Matrix<T>* matrix;
    Index stride;
    bool in_rows;
  };

  // Makes two matrices `count` times as long, if each then is a row-major or column-major one.
  static bool Fold(Index count, Growth first, Growth second) {
    Matrix<T> longer[2];
    for (const Growth* growth : {&first, &second}) {
      Matrix<T> m = growth->in_rows ? growth->matrix->Transposed() : *growth->matrix;
      if (m.cols == 1) m.col_stride = growth->stride;
      if (growth->stride != m.cols * m.col_stride) return false;
      if (m.rows > 1 && m.row_stride != 1 && m.col_stride != 1) return false;
      m.cols *= count;
      longer[growth == &second] = growth->in_rows ? m.Transposed() : m;
    }
    *first.matrix = longer[0], *second.matrix = longer[1];
    return true;
  }
};

// Computes a plan's targets on an algebra whose elements are scalars.
template <class T>
class Products {
 public:
  Products(Arena& arena, const ProductPlan<T>& plan)
      : plan_(plan),
        terms_(ItemCount(plan.summed)),
        // The partial sums of repeated products would not fit.
        run_(terms_ > kLongestRun && plan.repeated.size() == 1 ? std::sqrt(terms_) : terms_),
        left_(TakeStack(arena, plan.left, plan.in_depth.size())),
        right_(TakeStack(arena, plan.right, plan.in_depth.size() * plan.in_columns.size())),
        target_(TakeStack(arena, plan.target, plan.in_columns.size())),
        partial_(arena.Take<T>(
            run_ < terms_ ? plan.target.rows * plan.target.cols * plan.in_columns.size() : 0)) {}

  // More terms are summed in runs, so that the rounding error grows only with their number's root.
  static constexpr Index kLongestRun = 64;

  // The whole of one kept item.
  template <class Algebra>
  void Run(const Algebra& algebra, Index item) const {
    const Matrix<T> target = plan_.target.Shifted(Locate(plan_.kept, item).target);
    const Index count = plan_.in_columns.SizeAt(item);
    if (count == 1) return Sum(algebra, item, 0, terms_, target, plan_.update);
    Sum(algebra, item, 0, terms_, RowMajor(target_, target.rows, target.cols * count), {});
    const Stack<T> stack = SideBySide(target, plan_.in_columns.strides().target, count, target_);
    algebra.CopyEach(stack.place, stack.part, stack.parts, plan_.update);
  }

  // Its terms [begin, end), of which there is at least one.
  template <class Algebra>
  void Sum(const Algebra& algebra, Index item, Index begin, Index end, const Matrix<T>& target,
           Update<T> update) const {
    const Matrix<T> partial = RowMajor(partial_, target.rows, target.cols);
    for (Index first = begin; first < end; first += run_) {
      for (Index term = first; term < std::min(end, first + run_); ++term) {
        Multiply(algebra, item, term, first == begin ? target : partial,
                 {term > first || (first == begin && update.add), update.factor});
      }
      if (first > begin) algebra.Copy(partial, target, Update<T>::Add());
    }
  }

 private:
  static T* TakeStack(Arena& arena, const Matrix<T>& matrix, Index count) {
    return arena.Take<T>(count > 1 ? matrix.rows * matrix.cols * count : 0);
  }

  template <class Algebra>
  void Multiply(const Algebra& algebra, Index item, Index term, const Matrix<T>& target,
                Update<T> update) const {
    const auto stacked = [&](const Matrix<T>& first, Index stride, Index count, T* buffer) {
      const Stack<T> stack = SideBySide(first, stride, count, buffer);
      algebra.CopyEach(stack.part, stack.place, stack.parts);
      return stack.all;
    };
    const Offsets at = Locate(plan_.summed, term, Locate(plan_.kept, item));
    Matrix<T> left = plan_.left.Shifted(at.left), right = plan_.right.Shifted(at.right);
    if (const Index count = plan_.in_depth.SizeAt(term); count > 1) {
      const Offsets step = plan_.in_depth.strides();
      left = stacked(left, step.left, count, left_);
      right = stacked(right.Transposed(), step.right, count, right_).Transposed();
    }
    if (const Index count = plan_.in_columns.SizeAt(item); count > 1) {
      right = stacked(right, plan_.in_columns.strides().right, count, right_);
    }
    const Offsets step = plan_.repeated.strides();
    algebra.Multiply(left, right, target, update,
                     {plan_.repeated.SizeAt(item), step.left, step.right, step.target});
  }

  const ProductPlan<T>& plan_;  // At most one of its axes has groups.
  const Index terms_, run_;
  T *left_, *right_, *target_, *partial_;
};

// The target is not empty, and no summed axis is.
template <class Xpu, class T>
struct BatchedProduct {
  const ProductPlan<T>* plan;
};

// Copies an array of either float type into one of either.
template <class Xpu, class T>
struct Transfer {
  const void* source;
  void* target;
  DType source_type, target_type;
  Index count;
  bool add;

  // Calls body(source, target) with pointers of their types.
  template <class Body>
  void WithTypes(const Body& body) const {
    const auto from = [&](auto* typed_target) {
      source_type == DType::kFloat32 ? body(static_cast<const float*>(source), typed_target)
                                     : body(static_cast<const double*>(source), typed_target);
    };
    target_type == DType::kFloat32 ? from(static_cast<float*>(target))
                                   : from(static_cast<double*>(target));
  }
};

}  // namespace mxop
