// P A = L U with partial pivoting, for each algebra. inv.h describes the result.
#pragma once

#include <numeric>

#include "kernel/cpu/batch.h"
#include "kernel/cpu/rows.h"

namespace mxop::MXOP_TARGET {

// Read(a, items) copies the matrices to `factors`. Factorise() turns them into L and U, fills
// `order`, and tells which had a zero pivot: their factors mean nothing.
template <class Algebra>
class Lu;

// Each lane has its own pivot row, so rows are swapped through masks.
template <class T>
class Lu<LaneAlgebra<T>> {
  using Algebra = LaneAlgebra<T>;
  using Lanes = Matrix<Vec<T>>;

 public:
  Lu(Arena& arena, Index n)
      : factors(Algebra::Staging(arena, n, n)), order(Algebra::Staging(arena, 1, n)) {}

  void Read(Algebra, const Tensor<cpu, 3, T>& a, Range items) const {
    Algebra::Read(a, items, factors);
  }

  Mask<T> Factorise(Algebra) const {
    Mask<T> singular{};
    WithSmallConstant(factors.rows, [&](Index n) MXOP_INLINE_LAMBDA {
      const Lanes a = RowMajor(factors.data, n, n), rows = RowMajor(order.data, n, 1);
      for (Index i = 0; i < n; ++i) rows.data[i] = Splat<T>(i);
#pragma GCC unroll 6
      for (Index k = 0; k < n; ++k) {
        const Mask<T> pivot_row = FindPivot(a, k);
        SwapRows(a, k, pivot_row);
        SwapRows(rows, k, pivot_row);
        singular |= a(k, k) == 0;
        Eliminate(a, k);
      }
    });
    return singular;
  }

  const Lanes factors, order;

 private:
  // A NaN wins, so that a column of NaN and zeros is not taken for singular.
  MXOP_INLINE static Mask<T> FindPivot(const Lanes a, Index k) {
    Vec<T> largest = Abs(a(k, k));
    Mask<T> pivot_row = Splat<Bits<T>>(k), row = pivot_row;
    for (Index i = k + 1; i < a.rows; ++i) {
      const Vec<T> size = Abs(a(i, k));
      const Mask<T> better = (size > largest) | (size != size);
      largest = better ? size : largest;
      row += 1;
      pivot_row = better ? row : pivot_row;
    }
    return pivot_row;
  }

  MXOP_INLINE static void SwapRows(const Lanes a, Index k, Mask<T> other_row) {
    InRegisterBlocks(0, k + 1 < a.rows ? a.cols : 0, [&](auto width, Index col) MXOP_INLINE_LAMBDA {
      constexpr int kWidth = width;
      Vec<T> old_row[kWidth], new_row[kWidth];
      MXOP_UNROLL
      for (int j = 0; j < kWidth; ++j) new_row[j] = old_row[j] = a.Row(k)[col + j];
      Mask<T> row = Splat<Bits<T>>(k);
      for (Index i = k + 1; i < a.rows; ++i) {
        const Mask<T> chosen = other_row == (row += 1);
        MXOP_UNROLL
        for (int j = 0; j < kWidth; ++j) {
          Vec<T>& element = a.Row(i)[col + j];
          new_row[j] = chosen ? element : new_row[j];
          element = chosen ? old_row[j] : element;
        }
      }
      MXOP_UNROLL
      for (int j = 0; j < kWidth; ++j) a.Row(k)[col + j] = new_row[j];
    });
  }

  MXOP_INLINE static void Eliminate(const Lanes a, Index k) {
    for (Index i = k + 1; i < a.rows; ++i) a.Row(i)[k] /= a.Row(k)[k];
    InRegisterBlocks(k + 1, a.cols, [&](auto width, Index col) MXOP_INLINE_LAMBDA {
      constexpr int kWidth = width;
      Vec<T> pivot_row[kWidth];
      MXOP_UNROLL
      for (int j = 0; j < kWidth; ++j) pivot_row[j] = a.Row(k)[col + j];
      for (Index i = k + 1; i < a.rows; ++i) {
        const Vec<T> factor = a.Row(i)[k];
        MXOP_UNROLL
        for (int j = 0; j < kWidth; ++j) a.Row(i)[col + j] -= factor * pivot_row[j];
      }
    });
  }
};

// Factorises the left half of the columns, updates the right half by a triangular solve and a
// product, and factorises that. Both subtract term by term. So every element is rounded as in the
// plain algorithm, and equal rows still cancel exactly.
template <class T>
class Lu<BlockAlgebra<T>> {
  using Algebra = BlockAlgebra<T>;

 public:
  Lu(Arena& arena, Index n)
      : factors(arena.TakeMatrix<T>(n, n)),
        order(arena.TakeMatrix<T>(1, n)),
        panel_(arena.TakeMatrix<T>(kLargestUnhalved, RoundUp(n, kLanes<T>))),
        multipliers_(arena.Take<T>(panel_.cols)) {}

  void Read(const Algebra& algebra, const Tensor<cpu, 3, T>& a, Range item) const {
    algebra.Copy(AsMatrix(a, item.begin), factors);
  }

  bool Factorise(const Algebra& algebra) const {
    std::iota(order.data, order.data + order.cols, T{0});
    return !FactoriseColumns(algebra, {0, factors.cols});
  }

  const Matrix<T> factors, order;

 private:
  // Each returns false at a zero pivot.

  bool FactoriseColumns(const Algebra& algebra, Range cols) const {
    if (cols.size() <= kLargestUnhalved) return FactorisePanel(cols);
    const Index left = RoundUp(cols.size() / 2, kLargestUnhalved), right = cols.size() - left;
    if (!FactoriseColumns(algebra, {cols.begin, cols.begin + left})) return false;
    const Matrix<T> rest =
        factors.Block(cols.begin, cols.begin, factors.rows - cols.begin, cols.size());
    const Matrix<T> u = rest.Block(0, left, left, right), below = rest.Rows(left, rest.rows - left);
    algebra.Solve(rest.Block(0, 0, left, left), Triangle::UnitLower().TermByTerm(), u);
    algebra.Multiply(below.Cols(0, left), u, below.Cols(left, right),
                     Update<T>::SubtractTermByTerm());
    return FactoriseColumns(algebra, {cols.begin + left, cols.end});
  }

  // On a copy whose rows are the columns, padded with zeros to whole vectors.
  bool FactorisePanel(Range cols) const {
    const Index height = factors.rows - cols.begin;
    const Matrix<T> columns = factors.Block(cols.begin, cols.begin, height, cols.size());
    const Matrix<T> panel = panel_.Block(0, 0, cols.size(), RoundUp(height, kLanes<T>));
    for (Index j = 0; j < panel.rows; ++j) Store(&panel(j, panel.cols - kLanes<T>), Vec<T>{});
    CopyMatrix(columns.Transposed(), panel.Cols(0, height));
    for (Index k = 0; k < panel.rows; ++k) {
      const Index other = FindPivot(panel.Row(k), k, height);
      if (panel(k, other) == 0) return false;
      if (other != k) {
        for (Index j = 0; j < panel.rows; ++j) std::swap(panel(j, k), panel(j, other));
        SwapRows(cols.begin + k, cols.begin + other);
      }
      Eliminate(panel, k);
    }
    CopyMatrix(panel.Cols(0, height).Transposed(), columns);
    return true;
  }

  // The first of the largest in [k, end). They are compared as integers, so that a NaN wins.
  static Index FindPivot(const T* column, Index k, Index end) {
    Mask<T> largest = Splat<Bits<T>>(-1), places{}, place = LaneIndices<T>();
    const Mask<T> first = Splat<Bits<T>>(k), beyond = Splat<Bits<T>>(end);
    for (Index i = 0; i < end; i += kLanes<T>, place += kLanes<T>) {
      const Mask<T> outside = (place < first) | (place >= beyond);
      const Mask<T> size = reinterpret_cast<Mask<T>>(Abs(Load(column + i))) | outside;
      places = size > largest ? place : places;
      largest = Max(size, largest);
    }
    return -Largest(largest == Largest(largest) ? -places : -beyond);
  }

  void SwapRows(Index first, Index second) const {
    std::swap(order.data[first], order.data[second]);
    T *const x = factors.Row(first), *const y = factors.Row(second);
    ForEachVector<T>(factors.cols, [=](Index j, Index count) {
      const Vec<T> old_x = Load(x + j, count);
      Store(x + j, Load(y + j, count), count);
      Store(y + j, old_x, count);
    });
  }

  void Eliminate(const Matrix<T> panel, Index k) const {
    T* const multipliers = multipliers_;
    T* const pivot_column = panel.Row(k);
    const T pivot = pivot_column[k];
    const Index start = k / kLanes<T> * kLanes<T>;
    Mask<T> from_pivot = LaneIndices<T>() + static_cast<Bits<T>>(start - k);
    for (Index i = start; i < panel.cols; i += kLanes<T>, from_pivot += kLanes<T>) {
      const Vec<T> column = Load(pivot_column + i), quotient = column / pivot;
      Store(multipliers + i, from_pivot > 0 ? quotient : Vec<T>{});
      Store(pivot_column + i, from_pivot > 0 ? quotient : column);
    }
    InRegisterBlocks(k + 1, panel.rows, [&](auto width, Index first) {
      constexpr int kWidth = width;
      Vec<T> in_pivot_row[kWidth];
      MXOP_UNROLL
      for (int j = 0; j < kWidth; ++j) in_pivot_row[j] = Splat(panel.Row(first + j)[k]);
      for (Index i = start; i < panel.cols; i += kLanes<T>) {
        const Vec<T> multiplier = Load(multipliers + i);
        MXOP_UNROLL
        for (int j = 0; j < kWidth; ++j) {
          T* const place = panel.Row(first + j) + i;
          Store(place, Load(place) - multiplier * in_pivot_row[j]);
        }
      }
    });
  }

  const Matrix<T> panel_;
  T* const multipliers_;
};

}  // namespace mxop::MXOP_TARGET
