#include <numeric>

#include "kernel/cpu/batch.h"
#include "kernel/cpu/rows.h"
#include "operator/inv/inv.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class Algebra>
class Inverter;

// Each lane has its own pivot row, so rows are swapped through masks.
template <class T>
class Inverter<LaneAlgebra<T>> {
 public:
  Inverter(const InvForward<cpu, T>& job, LaneAlgebra<T>, Arena& arena)
      : job_(job),
        a_(LaneAlgebra<T>::Staging(arena, job.a.size(1), job.a.size(2))),
        pivot_rows_(arena.Take<Mask<T>>(a_.rows)) {}

  void operator()(Range items) {
    LaneAlgebra<T>::Read(job_.a, items, a_);
    Mask<T> singular{};
    for (Index k = 0; k < a_.rows; ++k) {
      pivot_rows_[k] = FindPivot(k);
      SwapRows(a_, k, pivot_rows_[k]);
      singular |= a_(k, k) == 0;
      Eliminate(k);
    }
    for (Index k = a_.rows - 2; k >= 0; --k) SwapRows(a_.Transposed(), k, pivot_rows_[k]);
    if (Any(singular)) MarkSingular(singular, items);
    LaneAlgebra<T>::Write(job_.inverse, items, a_, [](const auto&, bool) {});
  }

  Index first_singular = kNoIndex;

 private:
  // A NaN wins, so that a column of NaN and zeros is not taken for singular.
  Mask<T> FindPivot(Index k) const {
    Vec<T> largest = Abs(a_(k, k));
    Mask<T> pivot_row = Splat<Bits<T>>(k);
    for (Index i = k + 1; i < a_.rows; ++i) {
      const Vec<T> size = Abs(a_(i, k));
      const Mask<T> better = (size > largest) | (size != size);
      largest = better ? size : largest;
      pivot_row = better ? Splat<Bits<T>>(i) : pivot_row;
    }
    return pivot_row;
  }

  static void SwapRows(const Matrix<Vec<T>> a, Index k, Mask<T> other_row) {
    InRegisterBlocks(0, a.cols, [&](auto width, Index col) {
      constexpr int kWidth = width;
      Vec<T> old_row[kWidth], new_row[kWidth];
      MXOP_UNROLL
      for (int j = 0; j < kWidth; ++j) new_row[j] = old_row[j] = a(k, col + j);
      for (Index i = k + 1; i < a.rows; ++i) {
        const Mask<T> chosen = other_row == static_cast<Bits<T>>(i);
        MXOP_UNROLL
        for (int j = 0; j < kWidth; ++j) {
          Vec<T>& element = a(i, col + j);
          new_row[j] = chosen ? element : new_row[j];
          element = chosen ? old_row[j] : element;
        }
      }
      MXOP_UNROLL
      for (int j = 0; j < kWidth; ++j) a(k, col + j) = new_row[j];
    });
  }

  void Eliminate(Index k) const {
    const Index n = a_.rows;
    Vec<T>* pivot_row = a_.Row(k);
    const Vec<T> pivot = std::exchange(pivot_row[k], Splat<T>(1));
    for (Index i = 0; i < n; ++i) {
      if (i == k) continue;
      Vec<T>* row = a_.Row(i);
      const Vec<T> factor = std::exchange(row[k], Vec<T>{}) / pivot;
#pragma GCC unroll 4
      for (Index j = 0; j < n; ++j) row[j] -= factor * pivot_row[j];
    }
    const Vec<T> inverse_pivot = 1 / pivot;
    for (Index j = 0; j < n; ++j) pivot_row[j] *= inverse_pivot;
  }

  void MarkSingular(Mask<T> singular, Range items) {
    for (Index i = 0; i < a_.rows * a_.cols; ++i)
      a_.data[i] = singular ? Splat<T>(NAN) : a_.data[i];
    for (Index lane = 0; lane < items.size(); ++lane) {
      if (singular[lane]) first_singular = std::min(first_singular, items.begin + lane);
    }
  }

  const InvForward<cpu, T>& job_;
  const Matrix<Vec<T>> a_;
  Mask<T>* const pivot_rows_;
};

// Eliminates a panel of columns by itself. What the panel then holds is the matrix that does the
// same steps to all other columns, in one product.
template <class T>
class Inverter<BlockAlgebra<T>> {
 public:
  Inverter(const InvForward<cpu, T>& job, BlockAlgebra<T> algebra, Arena& arena)
      : job_(job),
        algebra_(std::move(algebra)),
        n_(job.a.size(1)),
        a_(arena.TakeMatrix<T>(n_, RoundUp(n_, kLanes<T>))),
        panel_(arena.TakeMatrix<T>(algebra_.PanelWidth(n_), a_.cols)),
        factors_(arena.Take<T>(a_.cols)),
        pivot_block_(arena.TakeMatrix<T>(algebra_.PanelWidth(n_), a_.cols)),
        row_order_(arena.Take<Index>(n_)) {}

  void operator()(Range item) {
    Fill(a_.Cols(n_, a_.cols - n_), T{0});
    Fill(panel_.Cols(n_, a_.cols - n_), T{0});
    algebra_.Copy(AsMatrix(job_.a, item.begin), a_.Cols(0, n_));
    std::iota(row_order_, row_order_ + n_, 0);
    bool regular = true;
    for (Index first = 0; regular && first < n_; first += panel_.rows) {
      regular = EliminateBlock({first, std::min(n_, first + panel_.rows)});
    }
    if (!regular) {
      first_singular = std::min(first_singular, item.begin);
      Fill(a_, T{NAN});
    }
    if (job_.inverse.wanted()) Deliver(AsMatrix(job_.inverse.tensor, item.begin));
  }

  Index first_singular = kNoIndex;

 private:
  bool EliminateBlock(Range block) const {
    const Matrix<T> columns = a_.Cols(block.begin, block.size());
    const Matrix<T> panel = panel_.Block(0, 0, block.size(), n_);  // Its rows are the columns.
    algebra_.Copy(columns.Transposed(), panel);
    for (Index k = block.begin; k < block.end; ++k) {
      const Index pivot_row = FindPivot(panel.Row(k - block.begin), k);
      if (panel(k - block.begin, pivot_row) == 0) return false;
      if (pivot_row != k) SwapRows(panel, k, pivot_row);
      Eliminate(panel, k - block.begin, k);
    }
    const Matrix<T> pivot_block = pivot_block_.Rows(0, block.size());
    algebra_.Copy(RowsOf(a_, block), pivot_block);
    Fill(RowsOf(a_, block), T{0});
    for (const Range cols :
         {Range{0, block.begin}, Range{block.end, block.end < n_ ? a_.cols : n_}}) {
      algebra_.Multiply(panel.Transposed(), pivot_block.Cols(cols.begin, cols.size()),
                        a_.Cols(cols.begin, cols.size()), Update<T>::Add());
    }
    algebra_.Copy(panel.Transposed(), columns);
    return true;
  }

  // The first of the largest, or a NaN.
  Index FindPivot(const T* column, Index k) const {
    const T largest = LargestMagnitude(column + k, n_ - k);
    for (Index i = k; i < n_; ++i) {
      if (largest == 0 ? column[i] != 0 : std::abs(column[i]) == largest) return i;
    }
    return k;
  }

  void SwapRows(const Matrix<T>& panel, Index k, Index other) const {
    std::swap(row_order_[k], row_order_[other]);
    std::swap_ranges(a_.Row(k), a_.Row(k) + a_.cols, a_.Row(other));
    for (Index j = 0; j < panel.rows; ++j) std::swap(panel(j, k), panel(j, other));
  }

  void Eliminate(const Matrix<T>& panel, Index own, Index k) const {
    const Index size = a_.cols;
    T* const factors = factors_;
    T* pivot_column = panel.Row(own);
    const T pivot = pivot_column[k], inverse_pivot = 1 / pivot;
    for (Index i = 0; i < size; i += kLanes<T>) {
      Store(factors + i, Load(pivot_column + i) / pivot);
      Store(pivot_column + i, Vec<T>{});
    }
    for (Index j = 0; j < panel.rows; ++j) {
      T* column = panel.Row(j);
      const T in_pivot_row = j == own ? 1 : column[k];
#pragma GCC unroll 4
      for (Index i = 0; i < size; i += kLanes<T>) {
        Store(column + i, Load(column + i) - in_pivot_row * Load(factors + i));
      }
      column[k] = in_pivot_row * inverse_pivot;
    }
  }

  void Deliver(const Matrix<T>& inverse) const {
    const bool add = job_.inverse.adds();
    algebra_.Split(n_, 1, 1.0 * n_ * n_, [&](Range rows, const auto&) {
      for (Index i = rows.begin; i < rows.end; ++i) {
        const T* source = a_.Row(i);
        T* target = inverse.Row(i);
#pragma GCC unroll 4
        for (Index j = 0; j < n_; ++j) {
          T& element = target[row_order_[j]];
          element = add ? element + source[j] : source[j];
        }
      }
    });
  }

  const InvForward<cpu, T>& job_;
  const BlockAlgebra<T> algebra_;
  const Index n_;
  const Matrix<T> a_;  // Its rows are padded with zeros to whole vectors, like the panel's.
  const Matrix<T> panel_;
  T* const factors_;
  const Matrix<T> pivot_block_;
  Index* const row_order_;  // Which row of the input each row is.
};

template <class T>
void Run(const InvForward<cpu, T>& job, const Device& device) {
  constexpr Index kLargestInLanes = sizeof(T) == 4 ? 24 : 18;  // Where the two meet, on AVX2.
  const Index n = job.a.size(1);
  Index& singular = *job.first_singular = kNoIndex;
  RunBatch<Inverter, T>(job, device, {job.a.size(0), n, n}, kLargestInLanes, [&](const auto& done) {
    singular = std::min(singular, done.first_singular);
  });
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(InvForward)
