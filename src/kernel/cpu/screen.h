// The screen: rough float32 cosines from a product in bytes, with a proven bound on their errors.
// It only tells its callers which pairs to compute exactly.
//
// A direction v is scaled and rounded to bytes, which stand for v'. Its "error" is |v - v'|. Since
// u.v - u'.v' = (u - u').v + u'.(v - v'), Cauchy-Schwarz gives
//
//   |u.v - u'.v'| <= error(u) + (1 + error(u)) error(v),
//
// and the product of the bytes is exact. The errors include room for float32's own rounding, so the
// bound also holds for the cosine as the float32 product computes it.
#pragma once

#include "kernel/cpu/gemm.h"

namespace mxop::MXOP_TARGET {

// Beyond this width the rounding alone could fill a 16-bit sum.
inline constexpr Index kWidestScreen = 1 << 14;

// The baseline's products of bytes are slower than those of floats.
inline constexpr bool kHasScreen = MXOP_TARGET_ISA != Isa::kBaseline;

template <class V>
MXOP_INLINE V ScreenBound(V row_error, float centre_error) {
  return row_error + (1 + row_error) * centre_error;
}

// Directions in bytes, four to a word. The columns are in another order, which is the same for all.
struct ByteRows {
  ByteRows(Arena& arena, Index rows, Index dim);

  Index depth;  // The words of a row.
  std::uint32_t* words;
  float* units;   // What 1 stands for in each row.
  float* errors;  // NaN if the row is not finite.
};

// The rows of a batch, which all threads share.
class ScreenedBatch {
 public:
  // `rows` is whole vectors.
  ScreenedBatch(Arena& arena, Isa isa, Index rows, Index dim);

  // They have length 1 or 0, and are whole vectors too.
  void Round(const Matrix<float>& directions) const;
  const float* errors() const { return rows_.errors; }

 private:
  friend class Screen;
  bool has_vnni_;
  ByteRows rows_;          // A vector holds the same word of neighbouring rows.
  std::uint32_t* starts_;  // Of each row's sums.
  std::uint32_t* one_row_;
};

// One thread's, for blocks of up to `centres`.
class Screen {
 public:
  Screen(Arena& arena, const ScreenedBatch& batch, Index centres, Index dim);

  void Round(const Matrix<float>& weight, const float* inverse_lengths) const;
  const float* errors() const { return centres_.errors; }

  // Fills a row for each of the rounded centres.
  void Multiply(const Matrix<float>& cosines, const Lookahead& lookahead = {}) const;

 private:
  ScreenedBatch batch_;
  ByteRows centres_;
};

}  // namespace mxop::MXOP_TARGET
