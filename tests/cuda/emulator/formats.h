// The operands of the tensor cores. Each converts to the number that the hardware multiplies.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace emulator {

inline float FloatOfBits(std::uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

struct Bfloat16 {
  operator float() const { return FloatOfBits(std::uint32_t{bits} << 16); }
  std::uint16_t bits;
};

struct Float16 {
  operator float() const {
    const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
    const float size = exponent == 31  ? (mantissa == 0 ? INFINITY : NAN)
                       : exponent == 0 ? std::ldexp(mantissa, -24)
                                       : std::ldexp(1024 + mantissa, exponent - 25);
    return bits >> 15 ? -size : size;
  }
  std::uint16_t bits;
};

// A float32, of whose mantissa 10 bits count. NVIDIA's kernels for Ampere round it to the nearest,
// with ties away from zero, as cvt.rna.tf32.f32 does.
struct Tf32 {
  operator float() const {
    return std::isfinite(FloatOfBits(bits)) ? FloatOfBits((bits + 0x1000) & ~0x1fffu)
                                            : FloatOfBits(bits);
  }
  std::uint32_t bits;
};

}  // namespace emulator
