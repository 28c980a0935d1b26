// Elimination with partial pivoting, and the inverse Y of each matrix A of a batch.
//
// From A Y = I follows dY = -Y dA Y, so the gradient is A' = -Y^T Y' Y^T (' marks a gradient).
// Second order: with H the gradient of A', Y' gets -Y H Y and Y gets -(Y' Y^T H^T + H^T Y^T Y').
//
// Step k of the elimination swaps row k with the pivot's row, and subtracts f_i = a_ik / pivot
// times row k from each row i below. f_i is a true quotient, so that equal rows cancel exactly and
// leave a zero pivot. With the f_i as L, this leaves P A = L U.
#pragma once

#include "operator/singular/singular.h"

namespace mxop {

template <class Xpu, class T>
struct Eliminate {
  bool inverts;
  T rcond;     // That of singular/singular.h.
  bool check;  // Whether first_singular matters.
  Tensor<Xpu, 3, T> a;
  // The inverse, or else U and below it L without its ones. NaN for a singular matrix.
  Result<Xpu, 3, T> result;
  Result<Xpu, 3, T> order;  // With L and U, 1 x n: which row of A each of their rows is.
  Index* first_singular;    // In the host's memory. kNoIndex if there is none.
};

template <class Xpu, class T>
struct InvBackward {
  Tensor<Xpu, 3, T> inverse_grad, inverse;
  Result<Xpu, 3, T> a_grad;
};

// `product` is a temporary of the same size as the others.
MXOP_ON_EITHER_SIDE
template <class Algebra, class E>
MXOP_SHARED void InverseGradient(const Algebra& algebra, const Matrix<E>& y,
                                 const Matrix<E>& y_grad, const Matrix<E>& product,
                                 const Matrix<E>& a_grad, bool add) {
  algebra.Multiply(y_grad, y.Transposed(), product);
  algebra.Multiply(y.Transposed(), product, a_grad, UpdateOf<Algebra>::AddIf(add).Negated());
}

}  // namespace mxop
