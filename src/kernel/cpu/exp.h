// The exponential of a vector, for softmax.
#pragma once

#include <array>

#include "kernel/cpu/simd.h"

namespace mxop::MXOP_TARGET {

template <class T, int kDegree>
constexpr std::array<T, kDegree + 1> InverseFactorials() {
  std::array<T, kDegree + 1> values{};
  double factorial = 1;
  for (int k = 0; k <= kDegree; factorial *= ++k) values[k] = static_cast<T>(1 / factorial);
  return values;
}

// exp(x) for x <= 80, within 2 ulp. Results near or below the smallest normal number are zero, and
// NaN stays NaN.
//
// With n = round(x / ln 2) and r = x - n ln 2, exp(x) = 2^n exp(r) and |r| <= ln(2) / 2.
template <class V>
MXOP_INLINE V Exp(V x) {
  using T = Lane<V>;
  using Limits = std::numeric_limits<T>;
  using Unsigned = Vec<std::make_unsigned_t<Bits<T>>>;
  constexpr int kMantissaBits = Limits::digits - 1;
  constexpr double kLn2 = 0.693147180559945309417;
  // ln 2 in two parts. The first has 9 bits, so its product with n is exact.
  constexpr T kLn2High = 0.693359375, kLn2Low = -2.121944400546905827679e-4;
  // The first Taylor term left out, r^(degree+1) / (degree+1)!, is below epsilon / 20.
  constexpr int kDegree = sizeof(T) == 4 ? 7 : 13;
  constexpr auto kTaylor = InverseFactorials<T, kDegree>();
  // Adding this rounds to an integer and leaves n, with the exponent's bias, in the lowest bits.
  constexpr T kRounder = T{1.5} * (Bits<T>{1} << kMantissaBits) + (Limits::max_exponent - 1);
  constexpr T kUnderflow = Limits::min_exponent * kLn2;

  const V shifted = x * static_cast<T>(1 / kLn2) + kRounder;
  const V n = shifted - kRounder;
  const V r = x - n * kLn2High - n * kLn2Low;
  V series = Splat(kTaylor[kDegree]);
  MXOP_UNROLL
  for (int k = kDegree - 1; k >= 0; --k) series = series * r + kTaylor[k];
  const V power = reinterpret_cast<V>(reinterpret_cast<Unsigned>(shifted) << kMantissaBits);
  return x < kUnderflow ? V{} : series * power;
}

// While alive, makes this thread take denormal operands and results for zero. Tiny probabilities
// and gradients would otherwise take a slow path in many CPUs.
class FlushDenormals {
#ifdef __SSE2__
 public:
  FlushDenormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace mxop::MXOP_TARGET
