// The inverse Y of each matrix A of a batch, by Gauss-Jordan elimination with partial pivoting.
//
// From A Y = I follows dY = -Y dA Y, so the gradient is A' = -Y^T Y' Y^T (' marks a gradient).
// Second order: with H the gradient of A', Y' gets -Y H Y and Y gets -(Y' Y^T H^T + H^T Y^T Y').
//
// Step k of the elimination works in place. It swaps row k with the pivot's row, subtracts
// f_i = a_ik / pivot times row k from each other row i, and divides row k by the pivot; column k,
// which would become a unit vector, takes the column of the inverse instead. f_i is a true
// quotient, so that equal rows cancel exactly and are found singular. In the end the row swaps are
// undone on the columns, in reverse.
#pragma once

#include "kernel/matrix.h"

namespace mxop {

template <class Xpu, class T>
struct InvForward {
  Tensor<Xpu, 3, T> a;
  Result<Xpu, 3, T> inverse;  // NaN for a matrix with a zero pivot.
  Index* first_singular;      // In the host's memory. kNoIndex if there is none.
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
