// What the CPU adds to singular.h: a shortcut for small matrices, and flags of either algebra.
#pragma once

#include "kernel/cpu/batch.h"
#include "kernel/cpu/rows.h"
#include "operator/singular/singular.h"

namespace mxop::MXOP_TARGET {

// For a small matrix even one more solution is much, and its determinant is a bound. With s the
// root mean square of the rows' lengths, the smallest singular value is above
// s |det(A / s)| / sqrt(e), by the inequality of the means. That settles most random matrices up to
// 20 x 20 in float32, and larger ones that are well conditioned.
template <class E>
class DeterminantBound {
 public:
  explicit DeterminantBound(const Matrix<E>& a) {
    E squares{};
    for (Index i = 0; i < a.rows; ++i) {
      E in_row{};
      if constexpr (std::is_floating_point_v<E>) {
        in_row = Dot(a.Row(i), a.Row(i), a.cols);
      } else {
        for (Index j = 0; j < a.cols; ++j) in_row += a.Row(i)[j] * a.Row(i)[j];
      }
      squares += in_row;
    }
    inverse_square_ = static_cast<float>(a.rows) / squares;
  }

  // The determinant is the product of the triangle's diagonal.
  template <class T>
  FlagOf<E> Shows(const Matrix<E>& triangle, T rcond) const {
    E square = E{} + 1;
    for (Index k = 0; k < triangle.rows; ++k) {
      square *= triangle.Row(k)[k] * triangle.Row(k)[k] * inverse_square_;
    }
    // The margin covers sqrt(e), a row that is longer than s, and the rounding of the pivots.
    const T least = 64 * std::max(rcond, kRcondOfLu<T>);
    return square > least * least && square < 2;  // Only an overflow gives more than 1.
  }

 private:
  E inverse_square_;
};

// Calls body(item) for each of the items for which the flag holds.
template <class Flag, class Body>
void ForEachFlagged(Flag flag, Range items, const Body& body) {
  if constexpr (std::is_same_v<Flag, bool>) {
    if (flag) body(items.begin);
  } else {
    for (Index lane = 0; lane < items.size(); ++lane) {
      if (flag[lane]) body(items.begin + lane);
    }
  }
}

}  // namespace mxop::MXOP_TARGET
