// The GEMM's kernels for a result of a few rows or columns. There a tile would leave lanes empty,
// and packing the large operand would take as long as the product.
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
      __builtin_prefetch(a.Row(i + kRows) + k, 0, 2);  // The next strip.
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

// Vectors lie along the shared axis. `a` must be row-major, and `b` at most 16 columns wide. Unlike
// in the other kernels, the result may have any strides.
template <class T>
void MultiplyByDots(const Product<T>& product) {
  auto [a, b, c, update, scratch] = product;
  constexpr Index kDepth = std::min<Index>(kLongestSum<T>, kRightBlockBytes / sizeof(T) / 16);
  for (Index k = 0; k < a.cols; k += kDepth, update.add = true) {
    const Matrix<T> left = a.Cols(k, std::min(kDepth, a.cols - k));
    Matrix<T> right = b.Rows(k, left.cols).Transposed();
    if (b.row_stride != 1) {
      const Matrix<T> copy = RowMajor(scratch->right, b.cols, left.cols);
      CopyMatrix(std::exchange(right, copy), copy);
    }
    Index row = 0;
    for (; row + 4 <= c.rows; row += 4)
      DotStrip<4>(left.Rows(row, 4), right, c.Rows(row, 4), update);
    for (; row < c.rows; ++row) DotStrip<1>(left.Rows(row, 1), right, c.Rows(row, 1), update);
  }
}

// `b` must be row-major. It is read in place, a part of L1 at a time, and in so few rows at once
// that the hardware fetches ahead in each.
template <class T>
void MultiplyFewRows(const Product<T>& product) {
  const auto& [a, b, c, update, scratch] = product;
  constexpr Index kPart = (8 << 10) / sizeof(T), kFewestRows = 8, kWidth = kPart / 4;
  const Index depth = std::clamp(kPart / b.row_stride, kFewestRows, kDepthBlock);
  for (Index col = 0; col < c.cols; col += kWidth) {
    const Matrix<T> target = c.Cols(col, std::min(kWidth, c.cols - col));
    for (Index k = 0; k < a.cols; k += depth) {
      const Matrix<T> left = a.Cols(k, std::min(depth, a.cols - k));
      const Matrix<T> later = b.Rows(k + left.cols, std::min(depth, b.rows - k - left.cols));
      const Span next = b.cols <= kWidth && b.IsDenseRowMajor() ? MemoryOf(later) : Span{};
      Multiply(left, InPlace(b.Block(k, col, left.cols, target.cols)), target,
               {update.add || k > 0, update.factor}, {next});
    }
  }
}

// The same by way of the result's transpose, for a column-major `a`.
template <class T>
void MultiplyFewColumns(const Product<T>& product) {
  const auto& [a, b, c, update, scratch] = product;
  for (Index row = 0; row < c.rows; row += kDepthBlock) {
    const Matrix<T> target = c.Rows(row, std::min(kDepthBlock, c.rows - row));
    const Matrix<T> transposed = RowMajor(scratch->right, c.cols, target.rows);
    MultiplyFewRows<T>(
        {b.Transposed(), a.Rows(row, target.rows).Transposed(), transposed, {}, scratch});
    CopyMatrix(transposed.Transposed(), target, update);
  }
}

}  // namespace mxop::MXOP_TARGET
