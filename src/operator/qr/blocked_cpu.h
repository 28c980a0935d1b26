// Blocked Householder QR of one matrix.
//
// The work is done on the transpose, so that columns and reflectors are contiguous rows. A panel's
// reflectors, the rows of V, are found one by one. Together they make H_1 ... H_b = I - V^T T V
// with an upper triangular T (Schreiber and Van Loan's compact WY form), which reaches all other
// columns in three products.
#pragma once

#include "kernel/cpu/block_algebra.h"
#include "kernel/cpu/lane_algebra.h"
#include "kernel/cpu/rows.h"
#include "operator/qr/qr.h"

namespace mxop::MXOP_TARGET {

template <class T>
class BlockFactoriser {
 public:
  BlockFactoriser(const QrForward<cpu, T>& job, BlockAlgebra<T> algebra, Arena& arena)
      : job_(job),
        algebra_(std::move(algebra)),
        m_(job.a.size(1)),
        n_(job.a.size(2)),
        q_cols_(job.q.tensor.size(2)),
        steps_(std::min(m_, n_)),
        panel_width_(algebra_.PanelWidth(steps_)),
        columns_(arena.TakeMatrix<T>(std::max(n_, q_cols_), RoundUp(m_, kLanes<T>))),
        v_(arena.TakeMatrix<T>(steps_, columns_.cols)),
        t_transposed_(arena.TakeMatrix<T>(steps_, panel_width_)),
        dots_(arena.TakeMatrix<T>(columns_.rows, panel_width_)),
        weights_(arena.TakeMatrix<T>(columns_.rows, panel_width_)),
        column_sizes_(arena.Take<T>(n_)),
        signs_(arena.Take<T>(q_cols_)) {}

  void operator()(Range item) const {
    LoadColumns(AsMatrix(job_.a, item.begin));
    std::fill_n(signs_, q_cols_, 1);
    for (Index first = 0; first < steps_; first += panel_width_) {
      const Range panel = PanelAt(first);
      for (Index j = panel.begin; j < panel.end; ++j) {
        FindReflector(j, panel);
        Reflect(j, panel);
      }
      FormT(panel);
      ReflectBlock(panel, {panel.end, n_}, TTransposed(panel).Transposed());
    }
    if (job_.r.wanted()) FormR(AsMatrix(job_.r.tensor, item.begin));
    if (job_.q.wanted()) FormQ(AsMatrix(job_.q.tensor, item.begin));
  }

 private:
  Range PanelAt(Index first) const { return {first, std::min(steps_, first + panel_width_)}; }
  Matrix<T> TTransposed(Range panel) const {
    return t_transposed_.Block(panel.begin, 0, panel.size(), panel.size());
  }
  // Reflectors are zero before their panel, and rows are padded with zeros to whole vectors.
  Matrix<T> FromPanelOn(const Matrix<T>& matrix, Range panel, Range rows) const {
    return matrix.Block(rows.begin, panel.begin, rows.size(), matrix.cols - panel.begin);
  }
  static T PowerOfTwoFor(T magnitude) { return NormalisingPowerOfTwo(Splat(magnitude))[0]; }

  // Scaling a column of A scales that of R, and nothing else.
  void LoadColumns(const Matrix<T>& a) const {
    algebra_.Copy(a.Transposed(), columns_.Block(0, 0, n_, m_));
    algebra_.Split(n_, 1, 0.25 * m_ * n_, [&](Range share, const auto&) {
      for (Index j = share.begin; j < share.end; ++j) {
        T* column = columns_.Row(j);
        const T scale = PowerOfTwoFor(LargestMagnitude(column, m_));
        std::fill(column + m_, column + columns_.cols, 0);
        PutScaled(column, column, scale, columns_.cols);
        column_sizes_[j] = 1 / scale;
      }
    });
  }

  // What is left of a column may be far smaller than the column was, so it is scaled again before
  // it is squared. The loops run over whole aligned vectors, with the head masked off.
  void FindReflector(Index j, Range panel) const {
    const Index start = j / kLanes<T> * kLanes<T>, size = columns_.cols - start;
    T* column = columns_.Row(j) + start;
    T* v = v_.Row(j) + start;
    const Mask<T> from_head = LaneIndices<T>() - static_cast<Bits<T>>(j - start);
    std::fill(v_.Row(j) + panel.begin, v, 0);
    Store(v, from_head > 0 ? Load(column) : Vec<T>{});
    PutScaled(v + kLanes<T>, column + kLanes<T>, T{1}, size - kLanes<T>);

    const T largest_in_tail = LargestMagnitude(v, size);
    const T scale = PowerOfTwoFor(std::max(largest_in_tail, std::abs(columns_(j, j))));
    PutScaled(v, v, scale, size);
    const T head = columns_(j, j) * scale, squares = LongDot(v, v, size);
    const T length = std::copysign(std::sqrt(head * head + squares), head);
    const Reflector<T> reflector = MakeReflector(head, length, largest_in_tail + squares == 0);
    PutScaled(v, v, reflector.tail_factor, size);
    Store(v, from_head == 0 ? Splat<T>(1) : from_head > 0 ? Load(v) : Vec<T>{});
    columns_(j, j) = reflector.beta / scale;
    t_transposed_(j, j - panel.begin) = reflector.tau;
    if (job_.positive) signs_[j] = std::copysign(T{1}, reflector.beta);
  }

  // Applies reflector j to the rest of its panel.
  void Reflect(Index j, Range panel) const {
    const Index start = j / kLanes<T> * kLanes<T>, end = columns_.cols;
    const T* v = v_.Row(j);
    const T tau = t_transposed_(j, j - panel.begin);
    InRegisterBlocks(j + 1, panel.end, [&](auto width, Index first) {
      constexpr int kWidth = width;
      T* const block = columns_.Row(first);
      const Index stride = columns_.row_stride;
      double totals[kWidth] = {};
      for (Index chunk = start; chunk < end; chunk += kLongestSum<T>) {
        Vec<T> sums[kWidth] = {};
        for (Index i = chunk, last = std::min(end, i + kLongestSum<T>); i < last; i += kLanes<T>) {
          MXOP_UNROLL
          for (int c = 0; c < kWidth; ++c) sums[c] += Load(v + i) * Load(block + c * stride + i);
        }
        MXOP_UNROLL
        for (int c = 0; c < kWidth; ++c) totals[c] += Sum(sums[c]);
      }
      Vec<T> dots[kWidth];
      MXOP_UNROLL
      for (int c = 0; c < kWidth; ++c) dots[c] = Splat(tau * static_cast<T>(totals[c]));
      for (Index i = start; i < end; i += kLanes<T>) {
        const Vec<T> direction = Load(v + i);
        MXOP_UNROLL
        for (int c = 0; c < kWidth; ++c) {
          Store(block + c * stride + i, Load(block + c * stride + i) - dots[c] * direction);
        }
      }
    });
  }

  // Column j of T is -tau_j T V v_j above the diagonal, and tau_j on it.
  void FormT(Range panel) const {
    const Matrix<T> v = FromPanelOn(v_, panel, panel), t = TTransposed(panel);
    const Matrix<T> gram = dots_.Block(0, 0, panel.size(), panel.size());
    algebra_.Multiply(v, v.Transposed(), gram);
    for (Index j = 0; j < panel.size(); ++j) {
      const T tau = t(j, j);
      for (Index i = 0; i < panel_width_; i += kLanes<T>) {
        Vec<T> sum{};
        for (Index l = i; l < j; ++l) sum += gram(j, l) * Load(t.Row(l) + i);
        const Mask<T> from_diagonal = LaneIndices<T>() + static_cast<Bits<T>>(i - j);
        Store(t.Row(j) + i, from_diagonal == 0 ? Splat(tau) : -tau * sum);
      }
    }
  }

  // X -= X V^T t V for some rows X of columns_. With t = T this applies the panel's reflectors in
  // their order, and with its transpose in reverse. Threads take rows, and so never meet.
  void ReflectBlock(Range panel, Range rows, const Matrix<T>& t) const {
    const Matrix<T> v = FromPanelOn(v_, panel, panel);
    const double operations = 2.0 * rows.size() * v.rows * v.cols / kLanes<T>;
    algebra_.Split(rows.size(), kTileRows, operations,
                   [&](Range share, const GemmScratch<T>& scratch) {
                     const Range own{rows.begin + share.begin, rows.begin + share.end};
                     const Matrix<T> x = FromPanelOn(columns_, panel, own);
                     const Matrix<T> dots = RowsOf(dots_, own).Cols(0, v.rows);
                     const Matrix<T> weights = RowsOf(weights_, own).Cols(0, v.rows);
                     Gemm(x, v.Transposed(), dots, {}, scratch);
                     Gemm(dots, t, weights, {}, scratch);
                     Gemm(weights, v, x, Update<T>::Subtract(), scratch);
                   });
  }

  void FormR(const Matrix<T>& r) const {
    const Matrix<T> transposed = columns_.Block(0, 0, n_, r.rows);
    algebra_.Assign(transposed, [&](Index j, Index i) {
      return i <= j ? transposed.Row(j)[i] * signs_[i] * column_sizes_[j] : 0;
    });
    algebra_.Copy(transposed.Transposed(), r, Update<T>::AddIf(job_.r.adds()));
  }

  // Last panel first: a panel then meets only the columns from its own on.
  void FormQ(const Matrix<T>& q) const {
    algebra_.Assign(columns_.Rows(0, q_cols_), [](Index, Index) { return T{0}; });
    for (Index j = 0; j < q_cols_; ++j) columns_(j, j) = signs_[j];
    for (Index first = RoundUp(steps_, panel_width_) - panel_width_; first >= 0;
         first -= panel_width_) {
      ReflectBlock(PanelAt(first), {first, q_cols_}, TTransposed(PanelAt(first)));
    }
    algebra_.Copy(columns_.Block(0, 0, q_cols_, m_).Transposed(), q,
                  Update<T>::AddIf(job_.q.adds()));
  }

  const QrForward<cpu, T>& job_;
  const BlockAlgebra<T> algebra_;
  const Index m_, n_, q_cols_, steps_;
  const Index panel_width_;
  const Matrix<T> columns_;  // A^T, which becomes R^T. Afterwards Q^T.
  const Matrix<T> v_, t_transposed_, dots_, weights_;
  T* const column_sizes_;
  T* const signs_;
};

}  // namespace mxop::MXOP_TARGET
