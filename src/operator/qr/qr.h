// Householder QR of each m x n matrix of a batch, with LAPACK's signs. k = min(m, n).
// gradient.h derives the gradient.
#pragma once

#include "kernel/matrix.h"

namespace mxop {

template <class Xpu, class T>
struct QrForward {
  bool positive;    // Makes R's diagonal non-negative.
  bool transposed;  // Whether to factorise the transposes of `a`'s matrices.
  Tensor<Xpu, 3, T> a;
  Result<Xpu, 3, T> q, r;  // Their shapes tell reduced from complete.

  MXOP_SHARED Matrix<T> A(Index item) const {
    return transposed ? AsMatrix(a, item).Transposed() : AsMatrix(a, item);
  }
  MXOP_SHARED Index m() const { return a.size(transposed ? 2 : 1); }
  MXOP_SHARED Index n() const { return a.size(transposed ? 1 : 2); }
};

template <class Xpu, class T>
struct QrBackward {
  Tensor<Xpu, 3, T> q_grad, r_grad;  // Either is empty if its output was not used.
  Tensor<Xpu, 3, T> q, r;
  Result<Xpu, 3, T> a_grad;
};

// 1 on the diagonals from `lowest` to `highest`, where 0 is the main one, and 0 elsewhere.
template <class Xpu, class T>
struct BandMask {
  Index lowest, highest;
  Result<Xpu, 3, T> mask;

  MXOP_SHARED void Put(Index element) const {
    const Index cols = mask.tensor.size(2), row = element / cols % mask.tensor.size(1);
    const Index diagonal = element % cols - row;
    mask.Put(element, diagonal >= lowest && diagonal <= highest);
  }
};

// A head of -0 gives beta another sign than one of +0, and a zero's sign can change when zero is
// subtracted from it. So where A's diagonal has a -0, the kernels touch just the elements that
// LAPACK touches. A reflector is skipped if tau is zero. It ends at its last row that is not zero,
// and at the last column that is not zero in those rows. Its dot products start from +0.
template <class E>
MXOP_SHARED auto IsNegativeZero(E value) {
  return (value == 0) & (1 / value < 0);
}

// H = I - tau v v^T, with v = (1, tail_factor * tail), maps (head, tail) to (beta, 0).
template <class E>
struct Reflector {
  E beta, tau, tail_factor;
};

// `signed_length` is the length of (head, tail) with head's sign: beta gets the other sign, so that
// head - beta does not cancel. Like LAPACK, this leaves a column alone whose tail is zero.
template <class E, class Condition>
MXOP_SHARED Reflector<E> MakeReflector(E head, E signed_length, Condition tail_is_zero) {
  const E difference = head + signed_length;
  return {tail_is_zero ? head : -signed_length, tail_is_zero ? E{} : difference / signed_length,
          tail_is_zero ? E{} : 1 / difference};
}

}  // namespace mxop
