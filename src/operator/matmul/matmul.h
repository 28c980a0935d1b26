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
  Stacks in_columns = {}, in_depth = {};  // Along the first kept and the first summed axis.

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
    return Stack(summed, in_depth, left.cols, left.rows + right.cols, target,
                 [](const BatchAxis&) { return true; });
  }
  bool StackInColumns() {
    return Stack(kept, in_columns, right.cols, left.rows + left.cols, left,
                 [](const BatchAxis& axis) { return axis.strides.left == 0; });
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

  template <class Suits>
  static bool Stack(BatchAxes& axes, Stacks& stacks, Index cols, Index copied,
                    const Matrix<T>& shared, Suits suits) {
    for (std::size_t i = 0; cols > 0 && i < axes.size(); ++i) {
      if (!suits(axes[i]) || !Stacks::Pay(axes[i], cols, copied, shared.rows * shared.cols))
        continue;
      stacks = Stacks(axes, i, cols, copied);
      return true;
    }
    return false;
  }
};

// Updates `target` with a sum of at least one term. Many terms are summed in runs, so that the
// rounding error grows only with their number's root. add_term(term, into, update) computes one,
// and `partial` is like the target, or without data if all terms are to make one run.
template <class E, class T, class AddTerm, class Copy>
void SumInRuns(Index terms, const Matrix<E>& target, Update<T> update, const Matrix<E>& partial,
               const AddTerm& add_term, const Copy& copy) {
  const Index run = partial.data == nullptr ? terms : static_cast<Index>(std::sqrt(terms));
  for (Index first = 0; first < terms; first += run) {
    for (Index term = first; term < std::min(terms, first + run); ++term) {
      add_term(term, first == 0 ? target : partial,
               Update<T>{term > first || (first == 0 && update.add), update.factor});
    }
    if (first > 0) copy(partial, target, Update<T>::Add());
  }
}

// Room for the `partial` of that many terms.
template <class E>
Matrix<E> TakePartialSum(Arena& arena, Index terms, Index rows, Index cols) {
  constexpr Index kLongestRun = 64;
  return terms > kLongestRun ? RowMajor(arena.Take<E>(rows * cols), rows, cols) : Matrix<E>{};
}

// Computes a plan's targets a product at a time, on an algebra whose elements are scalars.
template <class T>
class ProductByProduct {
 public:
  // Without `in_runs`, a product stands for several, whose partial sums would not fit.
  ProductByProduct(Arena& arena, const ProductPlan<T>& plan, bool in_runs = true)
      : plan_(plan),
        left_(TakeStack(arena, plan.left, plan.in_depth.height())),
        right_(TakeStack(arena, plan.right, plan.in_depth.height() * plan.in_columns.height())),
        target_(TakeStack(arena, plan.target, plan.in_columns.height())),
        partial_(TakePartialSum<T>(arena, in_runs ? ItemCount(plan.summed) : 1, plan.target.rows,
                                   plan.target.cols * plan.in_columns.height())) {}

  // The whole of one kept item.
  template <class Algebra>
  void Run(const Algebra& algebra, Index item) const {
    const Stacks& stacks = plan_.in_columns;
    const Matrix<T> target = plan_.target.Shifted(Locate(plan_.kept, item).target);
    const Index terms = ItemCount(plan_.summed), height = stacks.HeightAt(item);
    if (height == 1) return Sum(algebra, item, 0, terms, target, plan_.update);
    Sum(algebra, item, 0, terms, RowMajor(target_, target.rows, target.cols * height), {});
    SideBySide(
        target, stacks.strides().target, height, target_,
        [&](const auto& part, const auto& place) { algebra.Copy(place, part, plan_.update); });
  }

  // Some of its terms.
  template <class Algebra>
  void Sum(const Algebra& algebra, Index item, Index first, Index terms, const Matrix<T>& target,
           Update<T> update) const {
    const Offsets start = Locate(plan_.kept, item);
    const auto copy = [&](const auto&... arguments) { algebra.Copy(arguments...); };
    const auto add_term = [&](Index term, const Matrix<T>& into, Update<T> how) {
      const Offsets at = Locate(plan_.summed, first + term, start);
      Matrix<T> left = plan_.left.Shifted(at.left), right = plan_.right.Shifted(at.right);
      if (const Index height = plan_.in_depth.HeightAt(first + term); height > 1) {
        const Offsets step = plan_.in_depth.strides();
        left = SideBySide(left, step.left, height, left_, copy);
        right = SideBySide(right.Transposed(), step.right, height, right_, copy).Transposed();
      }
      if (const Index height = plan_.in_columns.HeightAt(item); height > 1) {
        right = SideBySide(right, plan_.in_columns.strides().right, height, right_, copy);
      }
      algebra.Multiply(left, right, into, how);
    };
    SumInRuns(terms, target, update, RowMajor(partial_.data, target.rows, target.cols), add_term,
              copy);
  }

 private:
  static T* TakeStack(Arena& arena, const Matrix<T>& matrix, Index height) {
    return arena.Take<T>(height > 1 ? matrix.rows * matrix.cols * height : 0);
  }

  const ProductPlan<T>& plan_;  // At most one of its axes is stacked.
  T *left_, *right_, *target_;
  Matrix<T> partial_;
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
