// QR's gradient (' marks one) has one formula for every shape. Write U for the leading k x k block
// of R, Z for the n x k matrix [inverse(U); 0], and low() for the part below the diagonal.
// Differentiating A = Q R gives Q^T dA Z = Q^T dQ + dR Z, a skew-symmetric matrix plus an upper
// triangular one. Its lower part therefore fixes Q^T dQ, and that fixes dR. The transpose of this
// map is
//
//   B = Q^T Q',   K = B + R R'^T,   A' = Q (R' + low(K - K^T) Z^T) + (Q' - Q B) Z^T.
//
// The last term is zero unless m > n. For m >= n this equals (Q' + Q copyltu(M)) R^-T of Seeger et
// al. (arXiv 1710.08717), and for m < n the split A = [X | Y] of Liao et al. (Phys. Rev. X 9,
// 031041). It needs neither A nor Y, and it exists only if U's diagonal has no zero.
//
// R R'^T can leave the type's range where its product with Z^T does not. But A' stays the same if R
// and Q' are both multiplied by a number, so an extreme R is first brought nearer to 1.
#pragma once

#include <cmath>

#include "operator/qr/qr.h"

namespace mxop {

template <class E>
struct QrGradientScratch {
  MXOP_ON_EITHER_SIDE
  template <class AnyArena>
  MXOP_SHARED QrGradientScratch(AnyArena& arena, Index m, Index n)
      : k(m < n ? m : n),
        middle(arena.template TakeMatrix<E>(k, n)),
        k_transposed(arena.template TakeMatrix<E>(k, k)),
        skew(arena.template TakeMatrix<E>(k, k)),
        solved(arena.template TakeMatrix<E>(k, m > n ? 2 * k : k)),
        scaled_r(arena.template TakeMatrix<E>(k, n)),
        scale(arena.template TakeMatrix<E>(1, 1)) {}

  Index k;
  Matrix<E> middle, k_transposed, skew, solved, scaled_r, scale;
};

// The elementwise steps of QrGradient. They are not lambdas because the host passes them to
// kernels, which take each to the Item of their matrix.

template <class E>
struct UpperPart {
  Matrix<E> matrix;  // Without data, it counts as zero.
  MXOP_SHARED UpperPart Item(Index i) const { return {matrix.Item(i)}; }
  MXOP_SHARED E operator()(Index i, Index j) const {
    return matrix.data != nullptr && j >= i ? matrix(i, j) : E{};
  }
};

template <class E>
struct DifferenceAboveDiagonal {
  Matrix<E> minuend, subtrahend;
  Matrix<E> addend;  // Added everywhere, if it has data.
  MXOP_SHARED DifferenceAboveDiagonal Item(Index i) const {
    return {minuend.Item(i), subtrahend.Item(i), addend.Item(i)};
  }
  MXOP_SHARED E operator()(Index i, Index j) const {
    return (j > i ? minuend(i, j) - subtrahend(i, j) : E{}) +
           (addend.data != nullptr ? addend(i, j) : E{});
  }
};

template <class E>
struct OnDiagonal {
  Matrix<E> value;  // One number, or no data for 1.
  MXOP_SHARED OnDiagonal Item(Index i) const { return {value.Item(i)}; }
  MXOP_SHARED E operator()(Index i, Index j) const {
    return i != j ? E{} : value.data != nullptr ? *value.data : E{} + 1;
  }
};

template <class E>
struct Scaled {
  Matrix<E> matrix, factor;  // The second is one number.
  MXOP_SHARED Scaled Item(Index i) const { return {matrix.Item(i), factor.Item(i)}; }
  MXOP_SHARED E operator()(Index i, Index j) const { return matrix(i, j) * *factor.data; }
};

// Whether to look for a factor. Otherwise R' may use nearly all of its type's range.
template <class E>
struct IsExtreme {
  Matrix<E> r;
  MXOP_SHARED auto operator()() const {
    return (Magnitude(r(0, 0)) > 0x1p16f) | (Magnitude(r(0, 0)) < 0x1p-16f);
  }
};

// Spares a GPU the next two loops, since its host cannot tell. Lanes have to go through them.
template <class E>
MXOP_SHARED bool IsOrdinary([[maybe_unused]] const Matrix<E>& r) {
  if constexpr (std::is_floating_point_v<E>) {
    return !IsExtreme<E>{r}();
  } else {
    return false;
  }
}

template <class E>
struct LargestInColumn {
  Matrix<E> r;
  MXOP_SHARED LargestInColumn Item(Index i) const { return {r.Item(i)}; }
  MXOP_SHARED E operator()(Index, Index j) const {
    E largest{};
    if (IsOrdinary(r)) return largest;
    for (Index i = 0; i <= j && i < r.rows; ++i) {
      largest = Magnitude(r(i, j)) > largest ? Magnitude(r(i, j)) : largest;
    }
    return largest;
  }
};

// A power of two, so that scaling is exact. R's columns may differ in size by all of T's range, so
// it takes neither the largest past 1, nor the smallest, nor an element of the diagonal.
template <class T, class E>
struct TowardsOne {
  Matrix<E> r, column_sizes;
  MXOP_SHARED TowardsOne Item(Index i) const { return {r.Item(i), column_sizes.Item(i)}; }
  MXOP_SHARED E operator()(Index, Index) const {
    if (IsOrdinary(r)) return E{} + 1;
    E smallest = Magnitude(r(0, 0)), largest{}, factor = E{} + 1;
    for (Index j = 0; j < r.cols; ++j) {
      const E size = column_sizes(0, j), least = j < r.rows ? Magnitude(r(j, j)) : size;
      smallest = (least < smallest) & (least > 0) ? least : smallest;
      largest = size > largest ? size : largest;
    }
    for (T step = sizeof(T) == 4 ? 0x1p64 : 0x1p512; step >= 256; step = std::sqrt(step)) {
      factor = smallest * factor >= step      ? factor / step
               : largest * factor <= 1 / step ? factor * step
                                              : factor;
    }
    return IsExtreme<E>{r}() ? factor : E{} + 1;
  }
};

// The formula at the top, on any algebra (see kernel/cpu/batch.h). A gradient without data counts
// as zero.
MXOP_ON_EITHER_SIDE
template <class Algebra, class E>
MXOP_SHARED void QrGradient(const Algebra& algebra, const Matrix<E>& q, Matrix<E> r,
                            const Matrix<E>& q_grad, const Matrix<E>& r_grad,
                            const QrGradientScratch<E>& scratch, const Matrix<E>& a_grad,
                            bool add) {
  const Index k = scratch.k;
  const Matrix<E> middle = scratch.middle, k_transposed = scratch.k_transposed;
  const bool has_q = q_grad.data != nullptr, has_r = r_grad.data != nullptr;
  const bool leaves_span = has_q && q.rows > k;  // Whether the last term is there.
  const Matrix<E> coefficients = scratch.solved.Cols(0, k);
  const Matrix<E> u_inverse = scratch.solved.Cols(k, leaves_span ? k : 0);
  // Columns before `end` of a triangle are zero from row `end` on. Eight slices skip most zeros.
  const Index slice = k < 2 * Algebra::kThinnestSlice ? k : RoundUp(k / 8, Algebra::kThinnestSlice);

  const bool scales = algebra.MayHold(IsExtreme<E>{r});
  const Matrix<E> scale = scales ? scratch.scale : Matrix<E>{};
  if (scales) {
    const Matrix<E> column_sizes = scratch.scaled_r.Rows(0, 1);
    algebra.Assign(column_sizes, LargestInColumn<E>{r});
    algebra.Assign(scratch.scale, TowardsOne<typename Algebra::Scalar, E>{r, column_sizes});
    algebra.Assign(scratch.scaled_r, Scaled<E>{r, scale});
    r = scratch.scaled_r;
  }

  // Below its diagonal R is constant, so whatever gradient arrives there does not count.
  algebra.Assign(middle, UpperPart<E>{r_grad});
  if (has_q) algebra.Multiply(q_grad.Transposed(), q, k_transposed);
  if (has_q && scales) algebra.Assign(k_transposed, Scaled<E>{k_transposed, scale});
  if (leaves_span) algebra.Copy(k_transposed, coefficients, UpdateOf<Algebra>().Negated());
  for (Index first = RoundUp(k, slice) - slice; has_r && first >= 0; first -= slice) {
    const bool is_last = first + slice >= k;  // It takes the columns beyond U too.
    const Index rows = is_last ? k : first + slice, cols = is_last ? r.cols - first : slice;
    algebra.Multiply(middle.Block(0, first, rows, cols), r.Block(0, first, rows, cols).Transposed(),
                     k_transposed.Block(0, 0, rows, rows), {has_q || !is_last});
  }

  // Transposed, the product with Z^T becomes a solve with U from the left.
  algebra.Copy(k_transposed.Transposed(), scratch.skew);
  algebra.Assign(coefficients,
                 DifferenceAboveDiagonal<E>{k_transposed, scratch.skew,
                                            leaves_span ? coefficients : Matrix<E>{}});
  if (leaves_span) {
    algebra.Solve(r.Cols(0, k), Triangle::Upper(), coefficients);
    algebra.Assign(u_inverse, OnDiagonal<E>{scale});
  }
  const Matrix<E> triangle = leaves_span ? u_inverse : coefficients;
  for (Index first = 0; first < k; first += slice) {
    const Index end = first + slice < k ? first + slice : k;
    algebra.Solve(r.Block(0, 0, end, end), Triangle::Upper(),
                  triangle.Block(0, first, end, end - first));
  }

  algebra.Copy(coefficients.Transposed(), middle.Cols(0, k), UpdateOf<Algebra>::Add());
  algebra.Multiply(q, middle, a_grad, UpdateOf<Algebra>::AddIf(add));
  for (Index first = 0; leaves_span && first < k; first += slice) {
    const Index width = first + slice < k ? slice : k - first;
    algebra.Multiply(q_grad.Cols(first, k - first),
                     u_inverse.Block(first, first, width, k - first).Transposed(),
                     a_grad.Cols(first, width), UpdateOf<Algebra>::Add());
  }
}

}  // namespace mxop
