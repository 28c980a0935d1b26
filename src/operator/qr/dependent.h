// Finds the matrices whose leading columns are dependent, from their R: see singular/singular.h.
#pragma once

#include "operator/singular/singular.h"

namespace mxop {

template <class Xpu, class T>
struct FindDependent {
  T rcond;
  bool check;           // Whether first_singular matters.
  Tensor<Xpu, 3, T> r;  // Of k rows. Its first k columns count.
  // Each of these becomes NaN if its R is singular or not finite. They may be absent, or R itself.
  Tensor<Xpu, 3, T> spoiled;
  Index* first_singular;  // In the host's memory. kNoIndex if there is none.

  template <class Algebra, class E>
  MXOP_IN_KERNEL Verdict<E> Judge(const Algebra& algebra, const SingularityTest<T, E>& test,
                                  const Matrix<E>& square) const {
    if (rcond > 0) return test(algebra, square.Transposed(), TriangularFactor<E>{square});
    FlagOf<E> zero{}, not_finite{};
    for (Index k = 0; k < square.rows; ++k) {
      zero = zero || square(k, k) == 0;
      not_finite = not_finite || 0 * square(k, k) != 0;
    }
    return {!zero && !not_finite, zero && !not_finite};
  }
};

}  // namespace mxop
