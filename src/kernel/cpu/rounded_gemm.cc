#include "kernel/cpu/rounded_gemm.h"

#include "kernel/cpu/tiles.h"
#include "kernel/stored_rows.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class T>
void Round(const T* source, T* target, Index count) {
  for (Index i = 0; i < count; ++i) target[i] = FromBfloat16(ToBfloat16(source[i]));
}

#if MXOP_VECTOR_BYTES == 64

constexpr Index kWidth = kLanes<float>;
using Halves = Vec<std::uint16_t>;

Pair MakePair(float first, float second) {
  return ToBfloat16(first) | Pair{ToBfloat16(second)} << 16;
}

// The lanes of `low`, and then those of `high`.
MXOP_INLINE Halves RoundBoth(Vec<float> low, Vec<float> high) {
#ifdef __AVX512BF16__
  return reinterpret_cast<Halves>(_mm512_cvtne2ps_pbh(high, low));
#else
  Halves halves;
  for (int i = 0; i < kWidth; ++i)
    halves[i] = ToBfloat16(low[i]), halves[kWidth + i] = ToBfloat16(high[i]);
  return halves;
#endif
}

// Pairs columns [col, col + count) of the rows 2 * pair and 2 * pair + 1. A missing row is zero.
MXOP_INLINE Vec<Pair> PairRows(const Matrix<float>& matrix, Index pair, Index col, Index count) {
  constexpr Halves kInterleaved = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                   8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  const float* first = matrix.Row(2 * pair) + col;
  const bool has_second = 2 * pair + 1 < matrix.rows;
  const Halves both = RoundBoth(Load(first, count),
                                has_second ? Load(first + matrix.row_stride, count) : Vec<float>{});
  Halves pairs;
#ifdef __AVX512BF16__
  pairs = reinterpret_cast<Halves>(_mm512_permutexvar_epi16(reinterpret_cast<__m512i>(kInterleaved),
                                                            reinterpret_cast<__m512i>(both)));
#else
  for (int i = 0; i < 2 * kWidth; ++i) pairs[i] = both[kInterleaved[i]];
#endif
  return reinterpret_cast<Vec<Pair>>(pairs);
}

// The rows of `buffer` are whole vectors.
Matrix<Pair> PairLeft(const Matrix<float>& a, const Matrix<Pair>& buffer) {
  const Index depth = CeilDiv(a.cols, 2);
  if (a.col_stride != 1) {
    const Matrix<float> stored = a.Transposed();
    for (Index pair = 0; pair < depth; ++pair) {
      Pair* target = buffer.Row(pair);
      ForEachVector<float>(
          a.rows, [=](Index i, Index n) { Store(target + i, PairRows(stored, pair, i, n)); });
    }
    return buffer.Block(0, 0, depth, a.rows).Transposed();
  }
  for (Index row = 0, cols = a.cols; row < a.rows; ++row) {
    const float* source = a.Row(row);
    Pair* target = buffer.Row(row);
    for (Index i = 0; i < cols; i += 2 * kWidth) {
      const Vec<float> high =
          i + kWidth < cols ? Load(source + i + kWidth, cols - i - kWidth) : Vec<float>{};
      Store(target + i / 2,
            reinterpret_cast<Vec<Pair>>(RoundBoth(Load(source + i, cols - i), high)));
    }
  }
  return buffer.Block(0, 0, a.rows, depth);
}

Panels<Pair> PackPairs(const Matrix<float> b, Pair* buffer) {
  constexpr Index kPanel = kPanelWidth<float>;
  const Index depth = CeilDiv(b.rows, 2);
  const auto place = [=](Index pair, Index col) {
    return buffer + (col / kPanel * depth + pair) * kPanel + col % kPanel;
  };
  if (b.col_stride == 1) {
    for (Index pair = 0; pair < depth; ++pair) {
      ForEachVector<float>(
          b.cols, [=](Index i, Index n) { Store(place(pair, i), PairRows(b, pair, i, n)); });
    }
  } else {  // The loss packs one such matrix in a pass, so this needs no vectors.
    for (Index col = 0; col < RoundUp(b.cols, kWidth); ++col) {
      const auto at = [&](Index row) { return row < b.rows && col < b.cols ? b(row, col) : 0; };
      for (Index pair = 0; pair < depth; ++pair)
        *place(pair, col) = MakePair(at(2 * pair), at(2 * pair + 1));
    }
  }
  return {buffer, depth, b.cols, kPanel, depth * kPanel};
}

template <class To, class From>
Panels<To> Reinterpreted(const Panels<From>& b) {
  return {reinterpret_cast<const To*>(b.data), b.depth, b.cols, b.row_stride, b.panel_stride};
}

#endif

}  // namespace

template <class T>
RoundedGemm<T>::RoundedGemm(Arena& arena, Precision precision, Isa isa, Index rows, Index cols)
    : operands_(precision != Precision::kBfloat16 ? Operands::kAsTheyAre
                : isa == Isa::kAvx512Bf16         ? Operands::kPaired
                                                  : Operands::kRounded),
      left_(arena.TakeMatrix<T>(operands_ == Operands::kAsTheyAre ? 0 : rows, cols)) {}

template <class T>
Panels<T> RoundedGemm<T>::Pack(const Matrix<T>& matrix, T* buffer) const {
#if MXOP_VECTOR_BYTES == 64
  if constexpr (std::is_same_v<T, float>) {
    if (operands_ == Operands::kPaired) {
      return Reinterpreted<float>(PackPairs(matrix, reinterpret_cast<Pair*>(buffer)));
    }
  }
#endif
  const Panels<T> panels = MXOP_TARGET::Pack(matrix, buffer);
  if (operands_ == Operands::kRounded)
    Round(buffer, buffer, PackedSize<T>(matrix.rows, matrix.cols));
  return panels;
}

template <class T>
void RoundedGemm<T>::Multiply(const Matrix<T>& a, const Panels<T>& b, const Matrix<T>& c,
                              Update<T> update, const Lookahead& lookahead) const {
  if (operands_ == Operands::kAsTheyAre) return MXOP_TARGET::Multiply(a, b, c, update, lookahead);
#if MXOP_VECTOR_BYTES == 64
  if constexpr (std::is_same_v<T, float>) {
    if (operands_ == Operands::kPaired) {
      const Matrix<Pair> buffer{reinterpret_cast<Pair*>(left_.data), left_.rows, left_.cols,
                                left_.row_stride, 1};
      return MultiplyInTiles(PairLeft(a, buffer), Reinterpreted<Pair>(b), c, update, lookahead);
    }
  }
#endif
  const bool transposed = a.col_stride != 1;
  const Matrix<T> stored = transposed ? a.Transposed() : a;
  const Matrix<T> left = left_.Block(0, 0, stored.rows, stored.cols);
  for (Index row = 0; row < left.rows; ++row) Round(stored.Row(row), left.Row(row), left.cols);
  MXOP_TARGET::Multiply(transposed ? left.Transposed() : left, b, c, update, lookahead);
}

template class RoundedGemm<float>;
template class RoundedGemm<double>;

}  // namespace mxop::MXOP_TARGET
