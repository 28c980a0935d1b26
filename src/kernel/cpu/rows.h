// Operations on contiguous runs of numbers.
#pragma once

#include <algorithm>

#include "kernel/cpu/simd.h"
#include "kernel/matrix.h"

namespace mxop::MXOP_TARGET {

// The sum over [0, size) of the vectors term(first, count), whose lanes past `count` must be zero.
template <class T, class Term>
MXOP_INLINE T SumOver(Index size, Term term) {
  constexpr int kChains = 4;  // Hides the latency of the additions.
  Vec<T> sums[kChains] = {};
  Index first = 0;
  for (; first + kChains * kLanes<T> <= size; first += kChains * kLanes<T>) {
    MXOP_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      sums[chain] += term(first + chain * kLanes<T>, kLanes<T>);
    }
  }
  for (; first < size; first += kLanes<T>) sums[0] += term(first, size - first);
  return Sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <class T>
MXOP_INLINE T Dot(const T* a, const T* b, Index size) {
  return SumOver<T>(size, [=](Index i, Index n) { return Load(a + i, n) * Load(b + i, n); });
}

// The rounding error of a sum in T grows with its length. Longer ones are cut up, and the pieces
// added in double.
template <class T>
inline constexpr Index kLongestSum = 256 * kLanes<T>;

// SumOver for any length.
template <class T, class Term>
MXOP_INLINE double LongSumOver(Index size, Term term) {
  double sum = 0;
  for (Index first = 0; first < size; first += kLongestSum<T>) {
    sum += SumOver<T>(std::min(kLongestSum<T>, size - first),
                      [=](Index i, Index n) { return term(first + i, n); });
  }
  return sum;
}

template <class T>
MXOP_INLINE double LongDot(const T* a, const T* b, Index size) {
  return LongSumOver<T>(size, [=](Index i, Index n) { return Load(a + i, n) * Load(b + i, n); });
}

// Ignores NaN.
template <class T>
MXOP_INLINE T LargestMagnitude(const T* values, Index size) {
  Vec<T> even{}, odd{};
  ForEachVector<T>(size, [&](Index i, Index n) {
    even = std::exchange(odd, Max(Abs(Load(values + i, n)), even));
  });
  return Largest(Max(even, odd));
}

// target = factor * source, or target += factor * source.
template <class T>
MXOP_INLINE void PutScaled(T* target, const T* source, T factor, Index size, bool add = false) {
  ForEachVector<T>(size, [=](Index i, Index n) {
    const Vec<T> scaled = factor * Load(source + i, n);
    Store(target + i, add ? Load(target + i, n) + scaled : scaled, n);
  });
}

template <class T>
MXOP_INLINE void AddScaled(T* target, const T* source, T factor, Index size) {
  PutScaled(target, source, factor, size, true);
}

// The Euclidean length, without overflow or underflow on the way. NaN if an element is not finite.
template <class T>
double Length(const T* values, Index size) {
  using Limits = std::numeric_limits<T>;
  const T squares = Dot(values, values, size);
  if (IsSafeSumOfSquares(squares)) return std::sqrt(double{squares});

  double largest = Limits::min(), scaled_squares = 0;
  for (Index i = 0; i < size; ++i) largest = std::max<double>(largest, std::abs(values[i]));
  for (Index i = 0; i < size; ++i) scaled_squares += (values[i] / largest) * (values[i] / largest);
  return largest * std::sqrt(scaled_squares);
}

// `matrix` must be row-major.
template <class T>
void Fill(const Matrix<T>& matrix, const T value) {
  for (Index row = 0; row < matrix.rows; ++row) std::fill_n(matrix.Row(row), matrix.cols, value);
}

}  // namespace mxop::MXOP_TARGET
