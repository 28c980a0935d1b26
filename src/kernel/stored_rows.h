// A matrix whose elements may be stored in 16 bits, for kernels that compute in float32 or wider.
#pragma once

#include <cmath>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include "kernel/matrix.h"

namespace mxop {

template <class To, class From>
MXOP_SHARED To BitCast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &value, sizeof(To));
  return result;
}

// A bfloat16 is the upper half of a float32. Both narrowings round to the nearest, ties to even.
MXOP_SHARED float FromBfloat16(std::uint16_t bits) {
  return BitCast<float>(std::uint32_t{bits} << 16);
}

MXOP_SHARED std::uint16_t ToBfloat16(float value) {
  const auto bits = BitCast<std::uint32_t>(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A float16 has 10 bits of mantissa for float32's 23, and an exponent bias of 15 for its 127. Its
// denormals are multiples of 2^-24.
MXOP_SHARED float FromFloat16(std::uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  const std::uint32_t magnitude = bits & 0x7fff;
  const std::uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  const float value = magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24f
                                        : BitCast<float>((magnitude << 13) + (rebias << 23));
  return bits & 0x8000 ? -value : value;
#endif
}

MXOP_SHARED std::uint16_t ToFloat16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const float size = std::fabs(value);
  const std::uint32_t bits = BitCast<std::uint32_t>(size);
  const std::uint32_t sign = BitCast<std::uint32_t>(value) >> 16 & 0x8000;
  if (!(size < 65520)) return sign | (size != size ? 0x7e00 : 0x7c00);
  // Floats near a half lie 2^-24 apart, so the addition does the rounding.
  if (size < 0x1p-14f) return sign | (BitCast<std::uint32_t>(size + 0.5f) & 0x7ff);
  return sign | (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
#endif
}

// `type` is float16 or bfloat16.
MXOP_SHARED float FromNarrow(std::uint16_t bits, DType type) {
  return type == DType::kFloat16 ? FromFloat16(bits) : FromBfloat16(bits);
}

MXOP_SHARED std::uint16_t ToNarrow(float value, DType type) {
  return type == DType::kFloat16 ? ToFloat16(value) : ToBfloat16(value);
}

// Row-major and contiguous. Its type is the kernel's T, or 16 bits wide if T is float.
struct StoredRows {
  void* data;
  DType type;
  Index rows, cols;
  Request request;  // Matters only for an output.

  MXOP_SHARED bool wanted() const { return request != Request::kSkip; }
  MXOP_SHARED bool adds() const { return request == Request::kAdd; }
  MXOP_SHARED bool is_narrow() const { return type == DType::kFloat16 || type == DType::kBfloat16; }

  MXOP_SHARED std::uint16_t* NarrowRow(Index row) const {
    return static_cast<std::uint16_t*>(data) + row * cols;
  }

  // For rows that are not narrow.
  template <class T>
  MXOP_SHARED Matrix<T> As() const {
    return RowMajor(static_cast<T*>(data), rows, cols);
  }

  template <class T>
  MXOP_SHARED T Get(Index row, Index col) const {
    return is_narrow() ? FromNarrow(NarrowRow(row)[col], type) : As<T>()(row, col);
  }

  // The output must be wanted.
  template <class T>
  MXOP_SHARED void Put(Index row, Index col, T value) const {
    if (adds()) value += Get<T>(row, col);
    if (is_narrow()) {
      NarrowRow(row)[col] = ToNarrow(value, type);
    } else {
      As<T>()(row, col) = value;
    }
  }
};

}  // namespace mxop
