// A team's operations on a contiguous run of numbers, with 16-byte loads where alignment allows.
// The order of a sum does not depend on the alignment.
#pragma once

#include <cstdint>
#include <limits>

#include "kernel/cuda/team.h"
#include "kernel/stored_rows.h"

namespace mxop::cuda {

template <class T, int kCount = 16 / sizeof(T)>
struct alignas(kCount * sizeof(T)) Pack {
  static constexpr int kSize = kCount;
  T values[kSize];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ T operator[](int i) const { return values[i]; }
  __device__ Pack operator*(T factor) const {
    Pack product;
    for (int i = 0; i < kSize; ++i) product[i] = values[i] * factor;
    return product;
  }
};

template <int kSize, class T>
__device__ bool IsWholePack(const T* place, Index count) {
  return count >= kSize && reinterpret_cast<std::uintptr_t>(place) % alignof(Pack<T, kSize>) == 0;
}

template <class T, int kSize = Pack<T>::kSize>
__device__ Pack<T, kSize> LoadAligned(const T* source) {
  return *reinterpret_cast<const Pack<T, kSize>*>(source);
}

// Reads at most `count` elements. The others are zero.
template <class T, int kSize = Pack<T>::kSize>
__device__ Pack<T, kSize> Load(const T* source, Index count = kSize) {
  if (IsWholePack<kSize>(source, count)) return LoadAligned<T, kSize>(source);
  Pack<T, kSize> pack;
  for (int i = 0; i < kSize; ++i) pack[i] = i < count ? source[i] : 0;
  return pack;
}

template <class T, int kSize>
__device__ void Store(T* target, const Pack<T, kSize>& pack, Index count = kSize) {
  if (IsWholePack<kSize>(target, count)) {
    *reinterpret_cast<Pack<T, kSize>*>(target) = pack;
    return;
  }
  for (int i = 0; i < kSize; ++i) {
    if (i < count) target[i] = pack[i];
  }
}

// As many 16-bit values as a Pack<T> holds. Their `type` is float16 or bfloat16.
template <class T>
using NarrowPack = Pack<std::uint16_t, Pack<T>::kSize>;

template <class T>
__device__ NarrowPack<T> Narrowed(const Pack<T>& pack, DType type) {
  NarrowPack<T> bits;
  for (int i = 0; i < Pack<T>::kSize; ++i) bits[i] = ToNarrow(pack[i], type);
  return bits;
}

template <class T>
__device__ Pack<T> Widened(const NarrowPack<T>& bits, DType type) {
  Pack<T> pack;
  for (int i = 0; i < Pack<T>::kSize; ++i) pack[i] = FromNarrow(bits[i], type);
  return pack;
}

// StoredRows's Get and Put, for a row's pack from `first` on.
template <class T>
__device__ Pack<T> Load(const StoredRows& stored, Index row, Index first) {
  const Index count = stored.cols - first;
  if (!stored.is_narrow()) return Load(stored.As<T>().Row(row) + first, count);
  return Widened<T>(Load<std::uint16_t, Pack<T>::kSize>(stored.NarrowRow(row) + first, count),
                    stored.type);
}

template <class T>
__device__ void Put(const StoredRows& stored, Index row, Index first, Pack<T> pack) {
  const Index count = stored.cols - first;
  if (stored.adds()) {
    const Pack<T> old = Load<T>(stored, row, first);
    for (int i = 0; i < Pack<T>::kSize; ++i) pack[i] += old[i];
  }
  if (!stored.is_narrow()) return Store(stored.As<T>().Row(row) + first, pack, count);
  Store(stored.NarrowRow(row) + first, Narrowed(pack, stored.type), count);
}

// The largest power of two up to `size`, within the range where it and its inverse are normal.
template <class T>
__device__ T PowerOfTwoBelow(T size) {
  using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  constexpr T kSmallest = std::numeric_limits<T>::min();
  constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  const T clamped = std::fmin(std::fmax(size, kSmallest), 1 / kSmallest);
  return BitCast<T>(BitCast<Bits>(clamped) >> kMantissa << kMantissa);
}

// Calls body(first, count) for each pack's worth of [0, size). `count` may exceed a pack.
template <class T, class Team, class Body>
__device__ void SpreadPacks(const Team& team, Index size, Body body) {
  constexpr Index kSize = Pack<T>::kSize;
  Spread(team, 0, CeilDiv(size, kSize),
         [&](Index pack) { body(pack * kSize, size - pack * kSize); });
}

template <class Team, class T>
__device__ T Dot(const Team& team, const T* a, const T* b, Index size) {
  T sum = 0;
  SpreadPacks<T>(team, size, [&](Index first, Index count) {
    const Pack<T> left = Load(a + first, count), right = Load(b + first, count);
    for (int i = 0; i < Pack<T>::kSize; ++i) sum += left[i] * right[i];
  });
  return Sum(team, sum);
}

// The rounding error of a sum in T grows with its length. Longer ones are cut up, and the pieces
// added in double.
template <class Team>
inline constexpr Index kLongestSum = 64 * Team::kSize;

// Dot for any length.
template <class Team, class T>
__device__ double LongDot(const Team& team, const T* a, const T* b, Index size) {
  double sum = 0;
  for (Index i = 0; i < size; i += kLongestSum<Team>)
    sum += Dot(team, a + i, b + i, std::min(size - i, +kLongestSum<Team>));
  return sum;
}

// The sum of term(i) over [begin, end), for any length.
template <class T, class Team, class Term>
__device__ T LongSum(const Team& team, Index begin, Index end, Term term) {
  double total = 0;
  for (Index first = begin; first < end; first += kLongestSum<Team>) {
    T sum = 0;
    Spread(team, first, std::min(end, first + kLongestSum<Team>), [&](Index i) { sum += term(i); });
    total += sum;
  }
  return Sum(team, static_cast<T>(total));
}

// Ignores NaN.
template <class Team, class T>
__device__ T LargestMagnitude(const Team& team, const T* values, Index size) {
  T largest = 0;
  Spread(team, 0, size, [&](Index i) { largest = std::fmax(largest, std::fabs(values[i])); });
  return Max(team, largest);
}

// The Euclidean length of element(i), without overflow or underflow on the way. NaN if one is not
// finite.
template <class T, class Team, class Element>
__device__ double RescaledLength(const Team& team, Index size, Element element) {
  T largest = std::numeric_limits<T>::min();
  Spread(team, 0, size, [&](Index i) { largest = std::fmax(largest, std::fabs(element(i))); });
  const double unit = Max(team, largest);
  double sum = 0;
  Spread(team, 0, size, [&](Index i) { sum += (element(i) / unit) * (element(i) / unit); });
  return unit * std::sqrt(Sum(team, sum));
}

// The same, in one pass where that is safe.
template <class Team, class T>
__device__ double Length(const Team& team, const T* values, Index size) {
  const T squares = Dot(team, values, values, size);
  if (IsSafeSumOfSquares(squares)) return std::sqrt(static_cast<double>(squares));
  return RescaledLength<T>(team, size, [&](Index i) { return values[i]; });
}

// target = factor * source, or target += factor * source.
template <class Team, class T>
__device__ void PutScaled(const Team& team, T* target, const T* source, T factor, Index size,
                          bool add) {
  SpreadPacks<T>(team, size, [&](Index first, Index count) {
    const Pack<T> values = Load(source + first, count);
    Pack<T> results = add ? Load(target + first, count) : Pack<T>{};
    for (int i = 0; i < Pack<T>::kSize; ++i) results[i] += factor * values[i];
    Store(target + first, results, count);
  });
}

}  // namespace mxop::cuda
