// The GEMM's kernels for a small or shallow right operand, where choosing blocks and tiles would
// take as long as the product. The result may have any number of rows.
#pragma once

#include "kernel/cpu/tiles.h"
#include "kernel/cpu/transpose.h"

namespace mxop::MXOP_TARGET {

// `b` stays in registers, in vectors that are no longer than its rows need.
template <int kDepth, int kCols, class T>
MXOP_INLINE void MultiplyTiny(const Product<T>& product) {
  const Matrix<T> a = product.a, b = product.b, c = product.c;
  const Update<T> update = product.update;
  constexpr int kWidth = kCols == 3 ? 4 : kCols;
  using Row = typename VectorType<T, kWidth * sizeof(T)>::Unaligned;
  const auto load = [](Row& row, const T* source, Index stride) MXOP_INLINE_LAMBDA {
    if (kWidth == kCols && stride == 1) return void(row = *reinterpret_cast<const Row*>(source));
    if constexpr (kCols == 1) row = Row{source[0]};
    if constexpr (kCols == 2) row = Row{source[0], source[stride]};
    if constexpr (kCols > 2) {
      row = Row{source[0], source[stride], source[2 * stride], source[(kCols - 1) * stride]};
    }
  };
  Row right[kDepth];
  MXOP_UNROLL
  for (int k = 0; k < kDepth; ++k) {
    load(right[k], b.Row(k), b.col_stride);
    right[k] *= update.factor;
  }
  for (Index i = 0; i < c.rows; ++i) {
    Row sum = a(i, 0) * right[0], old;
    MXOP_UNROLL
    for (int k = 1; k < kDepth; ++k) sum += a(i, k) * right[k];
    if (update.add) load(old, c.Row(i), 1), sum += old;
    if constexpr (kWidth == kCols) {
      *reinterpret_cast<Row*>(c.Row(i)) = sum;
    } else {
      c.Row(i)[0] = sum[0], c.Row(i)[1] = sum[1], c.Row(i)[2] = sum[2];
    }
  }
}

// The same for rows of up to a whole vector.
template <int kDepth, class T>
MXOP_INLINE void MultiplyInRegisters(const Product<T>& product) {
  const Matrix<T> a = product.a, b = product.b, c = product.c;
  const Update<T> update = product.update;
  Vec<T> right[kLanes<T>];
  if (b.col_stride != 1) LoadTransposed(b.data, b.col_stride, b.cols, kDepth, right);
  MXOP_UNROLL
  for (int k = 0; k < kDepth; ++k) {
    right[k] = update.factor * (b.col_stride == 1 ? Load(b.Row(k), b.cols) : right[k]);
  }
  for (Index i = 0; i < c.rows; ++i) {
    Vec<T> sum = a(i, 0) * right[0];
    MXOP_UNROLL
    for (int k = 1; k < kDepth; ++k) sum += a(i, k) * right[k];
    Store(c.Row(i), update.add ? Load(c.Row(i), c.cols) + sum : sum, c.cols);
  }
}

// For a row-major `b` of a few rows. Writing takes the time, and goes row by row.
template <int kDepth, class T>
MXOP_INLINE void MultiplyShallow(const Product<T>& product) {
  const Matrix<T> a = product.a, b = product.b, c = product.c;
  const Update<T> update = product.update;
  for (Index i = 0; i < c.rows; ++i) {
    Vec<T> left[kDepth];
    MXOP_UNROLL
    for (int k = 0; k < kDepth; ++k) left[k] = Splat(update.factor * a(i, k));
    T* const row = c.Row(i);
    ForEachVector<T>(c.cols, [&](Index j, Index count) MXOP_INLINE_LAMBDA {
      Vec<T> sum = left[0] * Load(b.data + j, count);
      MXOP_UNROLL
      for (int k = 1; k < kDepth; ++k) sum += left[k] * Load(b.Row(k) + j, count);
      Store(row + j, update.add ? Load(row + j, count) + sum : sum, count);
    });
  }
}

template <int kRows, int kVectors, class T>
MXOP_INLINE void MultiplySmallRows(const Matrix<T> a, const Panels<T> b, const Matrix<T> c,
                                   Update<T> update) {
  const Index last_count = b.cols - (kVectors - 1) * kLanes<T>;
  Vec<T> sums[kRows][kVectors] = {};
  for (Index k = 0; k < b.depth; ++k) {
    MXOP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec<T> right = Load(b.data + k * b.row_stride + v * kLanes<T>,
                                v + 1 < kVectors || b.padded ? kLanes<T> : last_count);
      MXOP_UNROLL
      for (int i = 0; i < kRows; ++i) sums[i][v] += a(i, k) * right;
    }
  }
  StoreTile(sums, c.data, c.row_stride, last_count, update.add, update.factor);
}

// Eight sums hide the latency of an FMA.
template <int kVectors, int kRows = 8 / kVectors, class T>
MXOP_INLINE void MultiplySmallFrom(Index row, const Matrix<T>& a, const Panels<T>& b,
                                   const Matrix<T>& c, Update<T> update) {
  for (; row + kRows <= c.rows; row += kRows) {
    MultiplySmallRows<kRows, kVectors>(a.Rows(row, kRows), b, c.Rows(row, kRows), update);
  }
  if constexpr (kRows > 1) MultiplySmallFrom<kVectors, kRows / 2>(row, a, b, c, update);
}

// For a `b` whose rows fit kVectors.
template <int kVectors, class T>
MXOP_INLINE void MultiplySmall(const Product<T>& p) {
  MultiplySmallFrom<kVectors>(0, p.a, PackUnlessSmall(p.b, p.scratch->right), p.c, p.update);
}

}  // namespace mxop::MXOP_TARGET
