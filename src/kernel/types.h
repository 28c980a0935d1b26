// The vocabulary that the host layer and the kernels have in common.
#pragma once

#include <cstdint>
#include <limits>

// Marks a function that is written once for every device.
#ifdef __CUDACC__
#define MXOP_SHARED __host__ __device__ inline
// Goes before a shared template whose arguments work only on the host, or only on the device.
#define MXOP_ON_EITHER_SIDE _Pragma("nv_exec_check_disable")
// Marks a function that is written once, and that a GPU's host never calls.
#define MXOP_IN_KERNEL __device__ inline
#else
#define MXOP_SHARED inline
#define MXOP_ON_EITHER_SIDE
#define MXOP_IN_KERNEL inline
#endif

namespace mxop {

// One array holds fewer than 2^31 elements, but products of sizes do not.
using Index = std::int64_t;

// MXNet's `grad_req`: null, write, add.
enum class Request { kSkip, kWrite, kAdd };

// What the operands of a matrix product are rounded to. The first rounds nothing, and the last
// three are permissions: a device without instructions for them takes the first. Only the CPU's
// loss knows the last.
enum class Precision { kFloat32, kBfloat16, kTf32, kFloat16, kInt8 };

// The values are mshadow's type flags.
enum class DType {
  kUnknown = -1,
  kFloat32,
  kFloat64,
  kFloat16,
  kUint8,
  kInt32,
  kInt8,
  kInt64,
  kBool,
  kBfloat16 = 12,
};

inline const char* Name(DType type) {
  constexpr const char* kNames[] = {"float32", "float64", "float16", "uint8",
                                    "int32",   "int8",    "int64",   "bool"};
  if (type == DType::kBfloat16) return "bfloat16";
  const bool listed = type >= DType::kFloat32 && type <= DType::kBool;
  return listed ? kNames[static_cast<int>(type)] : "another type";
}

template <class T>
inline constexpr DType kDTypeOf = DType::kUnknown;
template <>
inline constexpr DType kDTypeOf<float> = DType::kFloat32;
template <>
inline constexpr DType kDTypeOf<double> = DType::kFloat64;
template <>
inline constexpr DType kDTypeOf<std::int32_t> = DType::kInt32;
template <>
inline constexpr DType kDTypeOf<std::int64_t> = DType::kInt64;
template <>
inline constexpr DType kDTypeOf<std::uint8_t> = DType::kUint8;

// In place of an index when nothing was found. It is above every index, so that the first of
// several findings is their minimum.
inline constexpr Index kNoIndex = INT64_MAX;

// Whether a sum of squares has neither overflowed nor lost anything that matters to underflow.
template <class T>
MXOP_SHARED bool IsSafeSumOfSquares(T squares) {
  using Limits = std::numeric_limits<T>;
  return squares >= Limits::min() / (Limits::epsilon() * Limits::epsilon()) &&
         squares <= Limits::max();
}

MXOP_SHARED constexpr Index CeilDiv(Index value, Index step) { return (value + step - 1) / step; }
MXOP_SHARED constexpr Index RoundUp(Index value, Index step) { return CeilDiv(value, step) * step; }

}  // namespace mxop
