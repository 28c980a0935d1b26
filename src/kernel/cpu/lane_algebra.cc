#include "kernel/cpu/lane_algebra.h"

#include "kernel/cpu/transpose.h"

namespace mxop::MXOP_TARGET {
namespace {

// 4 x 2 sums take six loads for eight FMAs.
template <int kRows, int kCols, class V>
MXOP_INLINE void MultiplyBlock(const Matrix<V>& a, const Matrix<V>& b, const Matrix<V>& c,
                               Index row, Index col, Update<Lane<V>> update) {
  V sums[kRows][kCols] = {};
  for (Index k = 0; k < a.cols; ++k) {
    MXOP_UNROLL
    for (int i = 0; i < kRows; ++i) {
      MXOP_UNROLL
      for (int j = 0; j < kCols; ++j) sums[i][j] += a(row + i, k) * b(k, col + j);
    }
  }
  MXOP_UNROLL
  for (int i = 0; i < kRows; ++i) {
    MXOP_UNROLL
    for (int j = 0; j < kCols; ++j) {
      V& target = c(row + i, col + j);
      target = update.add ? target + update.factor * sums[i][j] : update.factor * sums[i][j];
    }
  }
}

}  // namespace

template <class T>
void LaneAlgebra<T>::Gather(const T* source, const LaneOffsets<T>& offsets, const Lanes& staging) {
  Vec<T>* const elements = staging.data;
  ForEachVector<T>(staging.rows * staging.cols, [=](Index i, Index n) MXOP_INLINE_LAMBDA {
    Vec<T> square[kLanes<T>];
    MXOP_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) square[lane] = Load(source + offsets[lane] + i, n);
    Transpose(square);
    MXOP_UNROLL
    for (int j = 0; j < kLanes<T>; ++j) elements[i + j] = square[j];
  });
}

template <class T>
void LaneAlgebra<T>::Scatter(const Lanes& staging, T* target, const LaneOffsets<T>& offsets,
                             Index count, bool add) {
  const Vec<T>* const elements = staging.data;
  const auto scatter = [&](Index matrices, bool adding) MXOP_INLINE_LAMBDA {
    ForEachVector<T>(staging.rows * staging.cols, [=](Index i, Index n) MXOP_INLINE_LAMBDA {
      Vec<T> square[kLanes<T>];
      MXOP_UNROLL
      for (int j = 0; j < kLanes<T>; ++j) square[j] = elements[i + j];
      Transpose(square);
      MXOP_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        if (lane >= matrices) break;
        T* place = target + offsets[lane] + i;
        Store(place, adding ? Load(place, n) + square[lane] : square[lane], n);
      }
    });
  };
  count == kLanes<T> && !add ? scatter(kLanes<T>, false) : scatter(count, add);
}

template <class T>
void LaneAlgebra<T>::Multiply(const Lanes& a, const Lanes& b, const Lanes& c, Update<T> update) {
  InRegisterBlocks(0, c.rows, [&](auto rows, Index row) {
    for (Index col = 0; col + 2 <= c.cols; col += 2)
      MultiplyBlock<rows, 2>(a, b, c, row, col, update);
    if (c.cols % 2 == 1) MultiplyBlock<rows, 1>(a, b, c, row, c.cols - 1, update);
  });
}

template <class T>
void LaneAlgebra<T>::Copy(const Lanes& source, const Lanes& target, Update<T> update) {
  for (Index i = 0; i < target.rows; ++i) {
    for (Index j = 0; j < target.cols; ++j) {
      const Vec<T> value = update.factor * source(i, j);
      target(i, j) = update.add ? target(i, j) + value : value;
    }
  }
}

template <class T>
void LaneAlgebra<T>::Solve(const Lanes& matrix, Triangle triangle, const Lanes& z) {
  if (matrix.rows == 0) return;
  // In the order of the steps, the triangle is a lower one.
  const Index first = triangle.RowAt(0, matrix.rows), sign = triangle.lower ? 1 : -1;
  const Lanes l{&matrix(first, first), matrix.rows, matrix.rows, sign * matrix.row_stride,
                sign * matrix.col_stride};
  const Lanes rows{z.Row(first), z.rows, z.cols, sign * z.row_stride, 1};
  const auto solve = [=](auto width, Index col) MXOP_INLINE_LAMBDA {
    WithSmallConstant(l.rows, [&](Index n) MXOP_INLINE_LAMBDA {
#pragma GCC unroll 6
      for (Index i = 0; i < n; ++i) {
        constexpr int kWidth = width;
        Vec<T> sums[kWidth];
        MXOP_UNROLL
        for (int j = 0; j < kWidth; ++j) sums[j] = rows(i, col + j);
        for (Index k = 0; k < i; ++k) {
          MXOP_UNROLL
          for (int j = 0; j < kWidth; ++j) sums[j] -= l(i, k) * rows(k, col + j);
        }
        const Vec<T> inverse_diagonal = triangle.unit ? Splat<T>(1) : 1 / l(i, i);
        MXOP_UNROLL
        for (int j = 0; j < kWidth; ++j) rows(i, col + j) = sums[j] * inverse_diagonal;
      }
    });
  };
  Index col = 0;  // Eight chains of FMAs keep both of their units busy.
  for (; col + 8 <= z.cols; col += 8) solve(std::integral_constant<int, 8>(), col);
  InRegisterBlocks(col, z.cols, solve);
}

// Each lane has its own order, so every row of the target looks at all of the source's.
template <class T>
void LaneAlgebra<T>::PermuteRows(const Lanes& order, bool inversely, const Lanes& source,
                                 const Lanes& target) {
  WithSmallConstant(target.rows, [=](Index n) MXOP_INLINE_LAMBDA {
    InRegisterBlocks(0, target.cols, [&](auto width, Index col) MXOP_INLINE_LAMBDA {
      for (Index i = 0; i < n; ++i) {
        constexpr int kWidth = width;
        Vec<T> row[kWidth] = {}, place{};
        for (Index k = 0; k < n; ++k, place += 1) {
          const Mask<T> chosen =
              inversely ? order.data[k] == static_cast<T>(i) : order.data[i] == place;
          MXOP_UNROLL
          for (int j = 0; j < kWidth; ++j) row[j] = chosen ? source.Row(k)[col + j] : row[j];
        }
        MXOP_UNROLL
        for (int j = 0; j < kWidth; ++j) target.Row(i)[col + j] = row[j];
      }
    });
  });
}

template class LaneAlgebra<float>;
template class LaneAlgebra<double>;

}  // namespace mxop::MXOP_TARGET
