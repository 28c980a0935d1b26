// One vector type for every instruction set, built on the compiler's vector extensions.
// Arithmetic, comparisons and `mask ? a : b` work lane by lane; a scalar operand is broadcast.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "kernel/cpu/target.h"

// Whether vectors are real AVX registers. Otherwise they are SSE2 or NEON registers, or the
// compiler's emulation of a wider one, and the portable branches below apply.
#if MXOP_VECTOR_BYTES == 64 && defined(__AVX512F__)
#define MXOP_NATIVE_512
#elif MXOP_VECTOR_BYTES == 32 && defined(__AVX2__)
#define MXOP_NATIVE_256
#endif

namespace mxop::MXOP_TARGET {

template <class T, int kBytes>
struct VectorType {
  typedef T Aligned __attribute__((vector_size(kBytes)));
  typedef T Unaligned __attribute__((vector_size(kBytes), aligned(alignof(T)), may_alias));
};

template <class T>
using Vec = typename VectorType<T, MXOP_VECTOR_BYTES>::Aligned;
template <class T>
inline constexpr int kLanes = MXOP_VECTOR_BYTES / sizeof(T);
// The element type of a vector.
template <class V>
using Lane = std::decay_t<decltype(std::declval<V>()[0])>;
// A vector with as many lanes as one of another type.
template <class T, int kCount>
using ShortVec = typename VectorType<T, kCount * sizeof(T)>::Aligned;
// The integer as wide as T. A comparison gives a vector of these: -1 for true, 0 for false.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
template <class T>
using Mask = Vec<Bits<T>>;

template <class T>
MXOP_INLINE Vec<T> Splat(T value) {
  return value - Vec<T>{};  // Unlike adding zero, this keeps -0 and so compiles to a broadcast.
}

// 0, 1, 2, ...
template <class T>
MXOP_INLINE Mask<T> LaneIndices() {
  Mask<T> indices{};
  MXOP_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) indices[lane] = lane;
  return indices;
}

template <class T>
MXOP_INLINE Vec<T> Load(const T* source) {
  return *reinterpret_cast<const typename VectorType<T, MXOP_VECTOR_BYTES>::Unaligned*>(source);
}

template <class T>
MXOP_INLINE void Store(T* target, Vec<T> value) {
  *reinterpret_cast<typename VectorType<T, MXOP_VECTOR_BYTES>::Unaligned*>(target) = value;
}

template <int kCount, class T>
MXOP_INLINE ShortVec<T, kCount> LoadShort(const T* source) {
  return *reinterpret_cast<const typename VectorType<T, kCount * sizeof(T)>::Unaligned*>(source);
}

// Lane i is source[place(i)]. The instruction for this is slower on many CPUs.
template <int kCount, class T, class Place>
MXOP_INLINE ShortVec<T, kCount> Gather(const T* source, Place place) {
  ShortVec<T, kCount> values{};
  MXOP_UNROLL
  for (int lane = 0; lane < kCount; ++lane) values[lane] = source[place(lane)];
  return values;
}

// Each lane in another type.
template <class To, class V>
MXOP_INLINE ShortVec<To, sizeof(V) / sizeof(Lane<V>)> Convert(V value) {
  return __builtin_convertvector(value, ShortVec<To, sizeof(V) / sizeof(Lane<V>)>);
}

// Reads only the first `count` >= 0 elements. The other lanes are zero.
template <class T>
MXOP_INLINE Vec<T> Load(const T* source, Index count) {
  if (count >= kLanes<T>) return Load(source);
#if defined(MXOP_NATIVE_512)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << count) - 1, source);
  if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd((1u << count) - 1, source);
#elif defined(MXOP_NATIVE_256)
  const auto mask = reinterpret_cast<__m256i>(LaneIndices<T>() < static_cast<Bits<T>>(count));
  if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(source, mask);
  if constexpr (sizeof(T) == 8) return _mm256_maskload_pd(source, mask);
#else
  Vec<T> value{};
  for (int lane = 0; lane < count; ++lane) value[lane] = source[lane];
  return value;
#endif
}

// Writes only the first `count` >= 0 elements.
template <class T>
MXOP_INLINE void Store(T* target, Vec<T> value, Index count) {
  if (count >= kLanes<T>) return Store(target, value);
#if defined(MXOP_NATIVE_512)
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(target, (1u << count) - 1, value);
  if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(target, (1u << count) - 1, value);
#elif defined(MXOP_NATIVE_256)
  // In pieces of 16, 8 and 4 bytes. AVX2's masked store takes a dozen cycles up to Zen 3.
  const Index bytes = count * sizeof(T);
  auto* place = reinterpret_cast<char*>(target);
  __m128i rest = _mm256_castsi256_si128(reinterpret_cast<__m256i>(value));
  if (bytes & 16) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(place), rest), place += 16;
    rest = _mm256_extracti128_si256(reinterpret_cast<__m256i>(value), 1);
  }
  if (bytes & 8) std::memcpy(place, &rest, 8), place += 8, rest = _mm_unpackhi_epi64(rest, rest);
  if (bytes & 4) std::memcpy(place, &rest, 4);
#else
  for (int lane = 0; lane < count; ++lane) target[lane] = value[lane];
#endif
}

// With its input, a result this large would not stay in a last-level cache anyway.
inline constexpr Index kStreamedBytes = 16 << 20;

// Writes past the caches, which saves reading the line first. `target` must be aligned to a vector,
// and the thread must call FinishStreaming before another one reads it.
template <class T>
MXOP_INLINE void Stream(T* target, Vec<T> value) {
#if defined(MXOP_NATIVE_512)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(target), reinterpret_cast<__m512i>(value));
#elif defined(MXOP_NATIVE_256)
  _mm256_stream_si256(reinterpret_cast<__m256i*>(target), reinterpret_cast<__m256i>(value));
#else
  *reinterpret_cast<Vec<T>*>(target) = value;
#endif
}

inline void FinishStreaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

// Calls body(first, count) for each vector's worth of [0, size). In the main loop `count` is a
// constant, so the Load and Store above lose their branches there.
template <class T, class Body>
MXOP_INLINE void ForEachVector(Index size, Body body) {
  Index first = 0;
  for (; first + kLanes<T> <= size; first += kLanes<T>) body(first, kLanes<T>);
  if (first < size) body(first, size - first);
}

// Lane i of the result is value[from[i]].
template <class V>
MXOP_INLINE V Permute(V value, Mask<Lane<V>> from) {
#ifdef __clang__
  V result;
  for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) result[lane] = value[from[lane]];
  return result;
#else
  return __builtin_shuffle(value, from);
#endif
}

// `b` where either is NaN.
template <class V>
MXOP_INLINE V Max(V a, V b) {
  return a > b ? a : b;
}

template <class V>
MXOP_INLINE V Abs(V value) {
  using M = Mask<Lane<V>>;
  return reinterpret_cast<V>(reinterpret_cast<M>(value) & std::numeric_limits<Lane<M>>::max());
}

// `magnitude` must not be negative.
template <class V>
MXOP_INLINE V CopySign(V magnitude, V sign) {
  using M = Mask<Lane<V>>;
  const M sign_bit = reinterpret_cast<M>(sign) & std::numeric_limits<Lane<M>>::min();
  return reinterpret_cast<V>(reinterpret_cast<M>(magnitude) | sign_bit);
}

// The power of two that brings `magnitude` near 1. It and its inverse are normal numbers, so
// scaling by either is exact.
template <class V>
MXOP_INLINE V NormalisingPowerOfTwo(V magnitude) {
  using Limits = std::numeric_limits<Lane<V>>;
  using M = Mask<Lane<V>>;
  const V lowest = Splat(Limits::min()), highest = Splat(1 / Limits::min());
  const V clamped = Max(magnitude > highest ? highest : magnitude, lowest);
  // Infinity is all of the exponent's bits. The exponents of p and 1 / p add up to infinity's - 1.
  const M exponent_bits = reinterpret_cast<M>(Splat(Limits::infinity()));
  const M exponent = reinterpret_cast<M>(clamped) & exponent_bits;
  return reinterpret_cast<V>(exponent_bits - reinterpret_cast<M>(lowest) - exponent);
}

template <class V>
MXOP_INLINE V Sqrt(V value) {
  // With -fno-math-errno the compiler turns this loop into one instruction.
  for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) value[lane] = std::sqrt(value[lane]);
  return value;
}

// The sum of the lanes, as a tree.
template <class V>
MXOP_INLINE Lane<V> Sum(V value) {
  if constexpr (sizeof(V) == 2 * sizeof(Lane<V>)) {
    return value[0] + value[1];
  } else {
    typename VectorType<Lane<V>, sizeof(V) / 2>::Aligned halves[2];
    std::memcpy(halves, &value, sizeof(V));
    return Sum(halves[0] + halves[1]);
  }
}

template <class V>
MXOP_INLINE Lane<V> Largest(V value) {
  if constexpr (sizeof(V) == 2 * sizeof(Lane<V>)) {
    return Max(value[0], value[1]);
  } else {
    typename VectorType<Lane<V>, sizeof(V) / 2>::Aligned halves[2];
    std::memcpy(halves, &value, sizeof(V));
    return Largest(Max(halves[0], halves[1]));
  }
}

template <class M>
MXOP_INLINE bool Any(M mask) {
  return Sum(mask) != 0;
}

}  // namespace mxop::MXOP_TARGET
