// Products whose operands are rounded to bfloat16 if the precision says so. Tensor cores multiply
// them where the GPU has such cores for bfloat16. Older GPUs get the same rounded values as floats.
#pragma once

#include "kernel/cuda/gemm.h"
#include "kernel/cuda/launch.h"
#include "kernel/stored_rows.h"

namespace mxop::cuda {

template <class T>
struct Factor {
  bool is_narrow;  // Says which of the two holds it.
  Matrix<T> wide;
  Matrix<std::uint16_t> narrow;

  Factor Transposed() const { return {is_narrow, wide.Transposed(), narrow.Transposed()}; }
  Factor FirstRows(Index count) const {
    return {is_narrow, wide.Rows(0, count), narrow.Rows(0, count)};
  }
};

template <class T>
void Gemm(const Device& device, const Factor<T>& a, const Factor<T>& b, const Matrix<T>& c,
          Update<T> update = {}) {
  if constexpr (std::is_same_v<T, float>) {
    if (a.is_narrow) return Gemm(device, a.narrow, b.narrow, c, update, Precision::kBfloat16);
  }
  Gemm(device, a.wide, b.wide, c, update);
}

// Makes a Factor of a matrix of up to `rows` x `cols`. Each call overwrites the one before.
template <class T>
class Rounder {
 public:
  Rounder(Arena& arena, const Device& device, Precision precision, Index rows, Index cols)
      : rounds_(precision == Precision::kBfloat16),
        buffer_{rounds_ && OnTensorCores(device, precision) == precision, {}, {}} {
    const Index stride = RoundUp(cols, 8);  // Tensor cores want rows that start 16 bytes apart.
    if (buffer_.is_narrow) {
      buffer_.narrow = RowMajor(arena.Take<std::uint16_t>(rows * stride), rows, stride);
    } else if (rounds_) {
      buffer_.wide = RowMajor(arena.Take<T>(rows * stride), rows, stride);
    }
  }

  Factor<T> operator()(const Device& device, const Matrix<T>& source) const {
    if (!rounds_) return {false, source, {}};
    const Factor<T> factor{buffer_.is_narrow, buffer_.wide.Block(0, 0, source.rows, source.cols),
                           buffer_.narrow.Block(0, 0, source.rows, source.cols)};
    ForEach<Warp>(device, source.rows, [=] __device__(Warp warp, Index row) {
      Spread(warp, 0, source.cols, [&](Index col) {
        const std::uint16_t bits = ToBfloat16(source(row, col));
        if (factor.is_narrow) {
          factor.narrow(row, col) = bits;
        } else {
          factor.wide(row, col) = FromBfloat16(bits);
        }
      });
    });
    return factor;
  }

 private:
  bool rounds_;
  Factor<T> buffer_;
};

}  // namespace mxop::cuda
