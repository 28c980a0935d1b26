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
void LaneAlgebra<T>::Gather(const T* source, Index stride, Index count, const Lanes& staging) {
  Vec<T>* const elements = staging.data;
  const auto gather = [&](Index matrices) MXOP_INLINE_LAMBDA {
    ForEachVector<T>(staging.rows * staging.cols, [=](Index i, Index n) MXOP_INLINE_LAMBDA {
      Vec<T> square[kLanes<T>];
      LoadTransposed(source + i, stride, matrices, n, square);
      MXOP_UNROLL
      for (int j = 0; j < kLanes<T>; ++j) elements[i + j] = square[j];
    });
  };
  count == kLanes<T> ? gather(kLanes<T>) : gather(count);  // The first has no branches.
}

template <class T>
void LaneAlgebra<T>::Scatter(const Lanes& staging, T* target, Index stride, Index count, bool add) {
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
        T* place = target + lane * stride + i;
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
void LaneAlgebra<T>::SolveUpper(const Lanes& u, const Lanes& z) {
  for (Index i = u.rows - 1; i >= 0; --i) {
    const Vec<T> inverse_diagonal = 1 / u(i, i);
    InRegisterBlocks(0, z.cols, [&](auto width, Index col) {
      constexpr int kWidth = width;
      Vec<T> sums[kWidth];
      MXOP_UNROLL
      for (int j = 0; j < kWidth; ++j) sums[j] = z(i, col + j);
      for (Index k = u.rows - 1; k > i; --k) {
        MXOP_UNROLL
        for (int j = 0; j < kWidth; ++j) sums[j] -= u(i, k) * z(k, col + j);
      }
      MXOP_UNROLL
      for (int j = 0; j < kWidth; ++j) z(i, col + j) = sums[j] * inverse_diagonal;
    });
  }
}

template class LaneAlgebra<float>;
template class LaneAlgebra<double>;

}  // namespace mxop::MXOP_TARGET
