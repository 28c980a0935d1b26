#include "kernel/cpu/block_algebra.h"

#include "kernel/cpu/rows.h"
#include "kernel/cpu/transpose.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class T>
void CopyColumnMajor(const Matrix<T> source, const Matrix<T> target, const Update<T> update) {
  // Bands of a few cache lines, so that both matrices are used in whole lines.
  constexpr Index kBand = 32;
  for (Index band = 0; band < target.rows; band += kBand) {
    const Index band_rows = std::min(kBand, target.rows - band);
    ForEachVector<T>(target.cols, [=](Index col, Index width) MXOP_INLINE_LAMBDA {
      ForEachVector<T>(band_rows, [=](Index row, Index height) MXOP_INLINE_LAMBDA {
        Vec<T> square[kLanes<T>];
        LoadTransposed(&source(band + row, col), source.col_stride, width, height, square);
        MXOP_UNROLL
        for (int i = 0; i < kLanes<T>; ++i) {
          if (i >= height) break;
          T* place = target.Row(band + row + i) + col;
          const Vec<T> value = update.factor * square[i];
          Store(place, update.add ? Load(place, width) + value : value, width);
        }
      });
    });
  }
}

// Below this many rows a product is too shallow for the GEMM.
constexpr Index kSubstitutionRows = 16;

template <class T>
void BackSubstitute(const Matrix<T> u, const Matrix<T> z) {
  T inverse_diagonal[kSubstitutionRows];
  for (Index i = 0; i < u.rows; ++i) inverse_diagonal[i] = 1 / u(i, i);
  constexpr int kVectors = 4;  // Independent chains of FMAs.
  Index col = 0;
  const auto solve = [&](auto vectors, Index count) MXOP_INLINE_LAMBDA {
    constexpr int kWidth = vectors;
    for (Index i = u.rows - 1; i >= 0; --i) {
      Vec<T> sums[kWidth];
      MXOP_UNROLL
      for (int v = 0; v < kWidth; ++v) sums[v] = Load(z.Row(i) + col + v * kLanes<T>, count);
      for (Index j = u.rows - 1; j > i; --j) {
        MXOP_UNROLL
        for (int v = 0; v < kWidth; ++v) {
          sums[v] -= u(i, j) * Load(z.Row(j) + col + v * kLanes<T>, count);
        }
      }
      MXOP_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        Store(z.Row(i) + col + v * kLanes<T>, sums[v] * inverse_diagonal[i], count);
      }
    }
    col += kWidth * kLanes<T>;
  };
  while (col + kVectors * kLanes<T> <= z.cols) {
    solve(std::integral_constant<int, kVectors>(), kLanes<T>);
  }
  while (col < z.cols) solve(std::integral_constant<int, 1>(), z.cols - col);
}

template <class T>
void SolveRecursively(const Matrix<T>& u, const Matrix<T>& z, const GemmScratch<T>& scratch) {
  if (u.rows <= kSubstitutionRows) return BackSubstitute(u, z);
  const Index top = RoundUp(u.rows / 2, kTileRows), bottom = u.rows - top;
  SolveRecursively(u.Block(top, top, bottom, bottom), z.Rows(top, bottom), scratch);
  Gemm(u.Block(0, top, top, bottom), z.Rows(top, bottom), z.Rows(0, top), Update<T>::Subtract(),
       scratch);
  SolveRecursively(u.Block(0, 0, top, top), z.Rows(0, top), scratch);
}

}  // namespace

template <class T>
void BlockAlgebra<T>::Copy(const Matrix<T>& source, const Matrix<T>& target,
                           Update<T> update) const {
  Split(target.rows, kLanes<T>, 1.0 * target.rows * target.cols, [&](Range rows, const auto&) {
    if (source.col_stride != 1) {
      return CopyColumnMajor(RowsOf(source, rows), RowsOf(target, rows), update);
    }
    for (Index row = rows.begin; row < rows.end; ++row) {
      PutScaled(target.Row(row), source.Row(row), update.factor, target.cols, update.add);
    }
  });
}

template <class T>
void BlockAlgebra<T>::SolveUpper(const Matrix<T>& u, const Matrix<T>& z) const {
  const double operations = 0.5 * u.rows * u.rows * z.cols / kLanes<T>;
  Split(z.cols, kPanelWidth<T>, operations, [&](Range cols, const GemmScratch<T>& scratch) {
    SolveRecursively(u, z.Cols(cols.begin, cols.size()), scratch);
  });
}

template class BlockAlgebra<float>;
template class BlockAlgebra<double>;

}  // namespace mxop::MXOP_TARGET
