// The operands of products at a chosen precision. The kernel that makes an operand also rounds it.
#pragma once

#include "kernel/cuda/gemm.h"
#include "kernel/cuda/launch.h"
#include "kernel/cuda/rows.h"

namespace mxop::cuda {

// What becomes of a precision on one GPU.
struct Rounding {
  Rounding(const Device& device, Precision precision)
      : asked(precision), on_cores(OnTensorCores(device, precision)) {}

  MXOP_SHARED bool is_narrow() const { return needs_scaling() || on_cores == Precision::kBfloat16; }
  // Whether our kernels round. TF32 is left to the hardware. bfloat16 is no mere permission: a GPU
  // without the type multiplies the rounded values as floats.
  MXOP_SHARED bool rounds() const { return is_narrow() || asked == Precision::kBfloat16; }
  // float16 has only 30 binades. Powers of two, which are exact, bring an operand's rows into them.
  MXOP_SHARED bool needs_scaling() const { return on_cores == Precision::kFloat16; }

  Precision asked, on_cores;
};

// A row-major operand, or its transpose. Only `values` has memory, or only `bits`.
template <class T>
struct Factor {
  Factor(Rounding rounding, const Matrix<T>& values, const Matrix<std::uint16_t>& bits = {})
      : rounding(rounding), values(values), bits(bits) {}

  Factor(Arena& arena, Rounding rounding, Index rows, Index cols) : Factor(rounding, {}) {
    const Index stride = RoundUp(cols, 8);  // Tensor cores want rows that start 16 bytes apart.
    if (rounding.is_narrow()) {
      bits = RowMajor(arena.Take<std::uint16_t>(rows * stride), rows, stride).Cols(0, cols);
    } else {
      values = RowMajor(arena.Take<T>(rows * cols), rows, cols);
    }
  }

  Factor Transposed() const { return {rounding, values.Transposed(), bits.Transposed()}; }
  Factor Corner(Index rows, Index cols) const {
    return {rounding, values.Block(0, 0, rows, cols), bits.Block(0, 0, rows, cols)};
  }

  // Rounds and stores at most `count` elements of a row.
  __device__ void Put(Index row, Index first, Pack<T> pack, Index count = Pack<T>::kSize) const {
    if (rounding.is_narrow()) {
      const DType type = rounding.needs_scaling() ? DType::kFloat16 : DType::kBfloat16;
      return Store(bits.Row(row) + first, Narrowed(pack, type), count);
    }
    if (rounding.rounds()) pack = Widened<T>(Narrowed(pack, DType::kBfloat16), DType::kBfloat16);
    Store(values.Row(row) + first, pack, count);
  }

  Rounding rounding;
  Matrix<T> values;
  Matrix<std::uint16_t> bits;
};

template <class T>
void Gemm(const Device& device, const Factor<T>& a, const Factor<T>& b, const Matrix<T>& c,
          Update<T> update = {}) {
  if constexpr (std::is_same_v<T, float>) {
    if (a.rounding.is_narrow()) return Gemm(device, a.bits, b.bits, c, update, a.rounding.on_cores);
  }
  Gemm(device, a.values, b.values, c, update, {}, a.rounding.on_cores);
}

}  // namespace mxop::cuda
