#include "kernel/cpu/block_algebra.h"

#include "kernel/cpu/copy.h"
#include "kernel/cpu/rows.h"
#include "kernel/switch_sizes.h"

namespace mxop::MXOP_TARGET {
namespace {

// Substitution in a small triangle.
template <class T>
void Substitute(const Matrix<T> matrix, const Triangle triangle, const Matrix<T> z) {
  // In the order of the steps, the triangle is a lower one.
  const Index n = matrix.rows, first = triangle.RowAt(0, n), sign = triangle.lower ? 1 : -1;
  const Matrix<T> l{&matrix(first, first), n, n, sign * matrix.row_stride,
                    sign * matrix.col_stride};
  T inverse_diagonal[kLargestUnhalved];
  for (Index i = 0; i < n; ++i) inverse_diagonal[i] = triangle.unit ? 1 : 1 / l(i, i);
  Index col = 0;
  const auto solve = [&](auto vectors, Index count) MXOP_INLINE_LAMBDA {
    constexpr int kWidth = vectors;
    Vec<T> solved[kLargestUnhalved][kWidth];
    for (Index i = 0; i < n; ++i) {
      T* const row = z.Row(first + sign * i) + col;
      Vec<T> sums[kWidth];
      MXOP_UNROLL
      for (int v = 0; v < kWidth; ++v) sums[v] = Load(row + v * kLanes<T>, count);
      for (Index j = 0; j < i; ++j) {
        MXOP_UNROLL
        for (int v = 0; v < kWidth; ++v) sums[v] -= l(i, j) * solved[j][v];
      }
      MXOP_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        solved[i][v] = sums[v] * inverse_diagonal[i];
        Store(row + v * kLanes<T>, solved[i][v], count);
      }
    }
    col += kWidth * kLanes<T>;
  };
  // The vectors are independent chains of FMAs.
  while (col + 8 * kLanes<T> <= z.cols) solve(std::integral_constant<int, 8>(), kLanes<T>);
  if (col + 4 * kLanes<T> <= z.cols) solve(std::integral_constant<int, 4>(), kLanes<T>);
  if (col + 2 * kLanes<T> <= z.cols) solve(std::integral_constant<int, 2>(), kLanes<T>);
  while (col < z.cols) solve(std::integral_constant<int, 1>(), z.cols - col);
}

}  // namespace

template <class T>
void SolveTriangle(const Matrix<T>& matrix, Triangle triangle, const Matrix<T>& z,
                   const GemmScratch<T>& scratch) {
  const Index n = matrix.rows;
  if (n <= kLargestUnhalved) return n == 0 ? void() : Substitute(matrix, triangle, z);
  // The rows that a product updates are whole tiles.
  const Index updated = RoundUp(n / 2, kTileRows);
  const Range early = triangle.lower ? Range{0, n - updated} : Range{updated, n};
  const Range late = triangle.lower ? Range{n - updated, n} : Range{0, updated};
  const auto block = [&](Range rows, Range cols) {
    return matrix.Block(rows.begin, cols.begin, rows.size(), cols.size());
  };
  SolveTriangle(block(early, early), triangle, RowsOf(z, early), scratch);
  Gemm(block(late, early), RowsOf(z, early), RowsOf(z, late),
       triangle.term_by_term ? Update<T>::SubtractTermByTerm() : Update<T>::Subtract(), scratch);
  SolveTriangle(block(late, late), triangle, RowsOf(z, late), scratch);
}

template <class T>
void BlockAlgebra<T>::Copy(const Matrix<T>& source, const Matrix<T>& target,
                           Update<T> update) const {
  const double operations = 1.0 * target.rows * target.cols;
  if (target.rows < target.cols && target.rows < threads() * kLanes<T>) {
    return Split(target.cols, kPanelWidth<T>, operations, [&](Range cols, const auto&) {
      CopyMatrix(source.Cols(cols.begin, cols.size()), target.Cols(cols.begin, cols.size()),
                 update);
    });
  }
  Split(target.rows, kLanes<T>, operations, [&](Range rows, const auto&) {
    CopyMatrix(RowsOf(source, rows), RowsOf(target, rows), update);
  });
}

template <class T>
void BlockAlgebra<T>::Solve(const Matrix<T>& matrix, Triangle triangle, const Matrix<T>& z) const {
  const double operations = 0.5 * matrix.rows * (matrix.rows + 8) * z.cols / kLanes<T>;
  Split(z.cols, kPanelWidth<T>, operations, [&](Range cols, const GemmScratch<T>& scratch) {
    SolveTriangle(matrix, triangle, z.Cols(cols.begin, cols.size()), scratch);
  });
}

template <class T>
void BlockAlgebra<T>::PermuteRows(const Matrix<T>& order, bool inversely, const Matrix<T>& source,
                                  const Matrix<T>& target) const {
  Split(target.cols, kPanelWidth<T>, 1.0 * target.rows * target.cols, [&](Range cols, const auto&) {
    for (Index i = 0; i < target.rows; ++i) {
      const auto other = static_cast<Index>(order.data[i]);
      PutScaled(target.Row(inversely ? other : i) + cols.begin,
                source.Row(inversely ? i : other) + cols.begin, T{1}, cols.size());
    }
  });
}

template void SolveTriangle(const Matrix<float>&, Triangle, const Matrix<float>&,
                            const GemmScratch<float>&);
template void SolveTriangle(const Matrix<double>&, Triangle, const Matrix<double>&,
                            const GemmScratch<double>&);
template class BlockAlgebra<float>;
template class BlockAlgebra<double>;

}  // namespace mxop::MXOP_TARGET
