// The GEMM's kernel for a result of a few columns, where a tile would leave lanes empty. Its
// vectors lie along the shared axis.
#pragma once

#include "kernel/cpu/copy.h"
#include "kernel/cpu/rows.h"
#include "kernel/cpu/tiles.h"

namespace mxop::MXOP_TARGET {

// Updates `c` with the dot products of kRows rows of `a` and kCols rows of `b`.
template <int kRows, int kCols, class T>
MXOP_INLINE void DotTile(const Matrix<T> a, const Matrix<T> b, const Matrix<T> c,
                         Update<T> update) {
  Vec<T> sums[kRows][kCols] = {};
  ForEachVector<T>(a.cols, [&](Index k, Index count) MXOP_INLINE_LAMBDA {
    Vec<T> right[kCols];
    MXOP_UNROLL
    for (int j = 0; j < kCols; ++j) right[j] = Load(b.Row(j) + k, count);
    MXOP_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Vec<T> left = Load(a.Row(i) + k, count);
      MXOP_UNROLL
      for (int j = 0; j < kCols; ++j) sums[i][j] += left * right[j];
    }
  });
  MXOP_UNROLL
  for (int i = 0; i < kRows; ++i) {
    MXOP_UNROLL
    for (int j = 0; j < kCols; ++j) c(i, j) = update.Apply(Sum(sums[i][j]), c(i, j));
  }
}

template <int kRows, class T>
MXOP_INLINE void DotStrip(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c,
                          Update<T> update) {
  // 4 x 3 sums and their operands fill 16 registers. Four columns go as 2 + 2.
  for (Index j = 0; j < c.cols;) {
    const Index left = c.cols - j;
    if (left >= 3 && left != 4) {
      DotTile<kRows, 3>(a, b.Rows(j, 3), c.Cols(j, 3), update), j += 3;
    } else if (left >= 2) {
      DotTile<kRows, 2>(a, b.Rows(j, 2), c.Cols(j, 2), update), j += 2;
    } else {
      DotTile<kRows, 1>(a, b.Rows(j, 1), c.Cols(j, 1), update), j += 1;
    }
  }
}

// `a` must be row-major, and `b` narrower than a vector or kMostThinRows. Unless that is
// column-major, it is copied into `buffer`, which holds as much as it or kRightBlockBytes.
template <class T>
void MultiplyByDots(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, Update<T> update,
                    T* buffer) {
  if (c.rows == 1 && c.cols == 1 && b.row_stride == 1) {
    c(0, 0) = update.Apply(LongDot(a.data, b.data, a.cols), c(0, 0));
    return;
  }
  constexpr Index kDepth = std::min<Index>(kLongestSum<T>, kRightBlockBytes / sizeof(T) / 16);
  for (Index k = 0; k < a.cols; k += kDepth, update.add = true) {
    const Matrix<T> left = a.Cols(k, std::min(kDepth, a.cols - k));
    Matrix<T> right = b.Rows(k, left.cols).Transposed();
    if (b.row_stride != 1) {
      const Matrix<T> copy = RowMajor(buffer, b.cols, left.cols);
      CopyMatrix(std::exchange(right, copy), copy);
    }
    Index row = 0;
    for (; row + 4 <= c.rows; row += 4)
      DotStrip<4>(left.Rows(row, 4), right, c.Rows(row, 4), update);
    for (; row < c.rows; ++row) DotStrip<1>(left.Rows(row, 1), right, c.Rows(row, 1), update);
  }
}

}  // namespace mxop::MXOP_TARGET
