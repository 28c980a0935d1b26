// Blocked Householder QR of one matrix that is not wide.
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

// What is kept of an m x n matrix, with m >= n, to form its Q.
template <class T>
struct Reflectors {
  Reflectors(Arena& arena, Index m, Index n)
      : m(m),
        v(arena.TakeMatrix<T>(n, RoundUp(m, kLanes<T>))),
        t_transposed(arena.TakeMatrix<T>(v.rows, PanelWidth(v.rows))) {}

  // In whole vectors. A wider panel makes the products deeper and faster, but is itself done by one
  // thread at a third of their speed.
  static Index PanelWidth(Index steps) { return steps <= kMostColumnsInNarrowPanels ? 16 : 32; }

  Index m;
  Matrix<T> v, t_transposed;
};

// For matrices of up to m rows, and with up to `cols` columns in A and in Q.
template <class T>
struct HouseholderScratch {
  HouseholderScratch(Arena& arena, Index m, Index cols)
      : columns(arena.TakeMatrix<T>(cols, RoundUp(m, kLanes<T>))),
        dots(arena.TakeMatrix<T>(cols, Reflectors<T>::PanelWidth(cols))),
        weights(arena.TakeMatrix<T>(cols, dots.cols)),
        column_sizes(arena.Take<T>(cols)) {}

  Matrix<T> columns, dots, weights;
  T* column_sizes;
};

template <class T>
class Householder {
 public:
  Householder(const BlockAlgebra<T>& algebra, const HouseholderScratch<T>& scratch,
              const Reflectors<T>& reflectors)
      : algebra_(algebra),
        m_(reflectors.m),
        steps_(reflectors.v.rows),
        panel_width_(reflectors.t_transposed.cols),
        v_(reflectors.v),
        t_transposed_(reflectors.t_transposed),
        columns_(scratch.columns.Cols(0, v_.cols)),
        dots_(scratch.dots),
        weights_(scratch.weights),
        column_sizes_(scratch.column_sizes) {}

  // R stays in the scratch memory, until FormQ or another matrix takes that.
  void Factorise(const Matrix<T>& a) const {
    LoadColumns(a);
    bool like_lapack = false;
    for (Index j = 0; j < steps_; ++j) like_lapack |= IsNegativeZero(columns_(j, j));
    for (Index first = 0; first < steps_; first += panel_width_) {
      const Range panel = PanelAt(first);
      const Index reach = like_lapack ? FactoriseLikeLapack(panel) : FactorisePanel(panel);
      FormT(panel);
      ReflectBlock(panel, {reach, steps_}, TTransposed(panel).Transposed());
    }
  }

  // The element on R's diagonal, times a power of two.
  T Beta(Index j) const { return columns_(j, j); }

  // Each row is multiplied by its sign, if there are any.
  void FormR(const Matrix<T>& r, const T* signs, bool add) const {
    const Matrix<T> transposed = columns_.Block(0, 0, r.cols, r.rows);
    algebra_.Split(r.cols, 1, 0.5 * r.rows * r.cols, [&](Range share, const auto&) {
      for (Index j = share.begin; j < share.end; ++j) {
        T* const column = transposed.Row(j);
        const Index size = std::min(j + 1, r.rows);
        PutScaled(column, column, column_sizes_[j], size);
        for (Index i = 0; signs != nullptr && i < size; ++i) column[i] *= signs[i];
        std::fill(column + size, column + r.rows, T{0});
      }
    });
    algebra_.Copy(transposed.Transposed(), r, Update<T>::AddIf(add));
  }

  // Computes Q times an upper triangle, whose column j start(j, column) writes over zeros.
  template <class Start>
  void FormQ(const Matrix<T>& q, bool add, const Start& start) const {
    if (steps_ > panel_width_ || q.cols > steps_) {
      return algebra_.Copy(FormQTransposed(q.cols, start).Transposed(), q, Update<T>::AddIf(add));
    }
    // A single panel meets only the triangle, so its last product can write Q where it belongs.
    const Index n = steps_;
    const Matrix<T> triangle = columns_.Block(0, 0, n, n);
    const Matrix<T> dots = dots_.Block(0, 0, n, n), weights = weights_.Block(0, 0, n, n);
    Fill(triangle, T{0});
    for (Index j = 0; j < n; ++j) start(j, triangle.Row(j));
    algebra_.Multiply(v_.Cols(0, n), triangle.Transposed(), dots);
    algebra_.Multiply(TTransposed({0, n}).Transposed(), dots, weights);
    algebra_.Multiply(v_.Cols(0, m_).Transposed(), weights, q, Update<T>::AddIf(add).Negated());
    algebra_.Copy(triangle.Transposed(), q.Rows(0, n), Update<T>::Add());
  }

  // The same in the scratch memory. Last panel first: a panel then meets only the columns from its
  // own on.
  template <class Start>
  Matrix<T> FormQTransposed(Index cols, const Start& start) const {
    algebra_.Split(cols, 1, 0.25 * m_ * cols, [&](Range share, const auto&) {
      Fill(RowsOf(columns_, share), T{0});
      for (Index j = share.begin; j < share.end; ++j) start(j, columns_.Row(j));
    });
    for (Index first = RoundUp(steps_, panel_width_) - panel_width_; first >= 0;
         first -= panel_width_) {
      ReflectBlock(PanelAt(first), {first, cols}, TTransposed(PanelAt(first)));
    }
    return columns_.Block(0, 0, cols, m_);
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
    algebra_.Copy(a.Transposed(), columns_.Block(0, 0, a.cols, m_));
    algebra_.Split(a.cols, 1, 0.25 * m_ * a.cols, [&](Range share, const auto&) {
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
    const Vec<T> first = from_head > 0 ? Load(column) : Vec<T>{};
    const T* const rest = column + kLanes<T>;
    const Index rest_size = size - kLanes<T>;

    const T largest_in_tail =
        std::max(LargestMagnitude(rest, rest_size), Largest(Max(Abs(first), Vec<T>{})));
    const T scale = PowerOfTwoFor(std::max(largest_in_tail, std::abs(columns_(j, j))));
    const auto square = [scale](Vec<T> value) { return (value * scale) * (value * scale); };
    const T head = columns_(j, j) * scale;
    const T squares = Sum(square(first)) + LongSumOver<T>(rest_size, [=](Index i, Index) {
                        return square(Load(rest + i));
                      });
    const T length = std::copysign(std::sqrt(head * head + squares), head);
    const Reflector<T> reflector = MakeReflector(head, length, largest_in_tail + squares == 0);
    const T factor = reflector.tail_factor;
    Store(v, from_head == 0 ? Splat<T>(1) : from_head > 0 ? first * scale * factor : Vec<T>{});
    for (Index i = kLanes<T>; i < size; i += kLanes<T>)
      Store(v + i, Load(column + i) * scale * factor);
    columns_(j, j) = reflector.beta / scale;
    t_transposed_(j, j - panel.begin) = reflector.tau;
  }

  // Both find a panel's reflectors, and return the end of the columns that they applied them to.

  Index FactorisePanel(Range panel) const {
    for (Index j = panel.begin; j < panel.end; ++j) {
      FindReflector(j, panel);
      Reflect(j, panel);
    }
    return panel.end;
  }

  // Touches just the elements that qr.h names. LAPACK's panels have 32 columns, and its last one
  // takes all the rest once 128 steps are left.
  Index FactoriseLikeLapack(Range panel) const {
    const Index first = panel.begin / 32 * 32, reach = steps_ - first <= 128 ? steps_ : first + 32;
    for (Index j = panel.begin; j < panel.end; ++j) {
      FindReflector(j, panel);
      const T tau = t_transposed_(j, j - panel.begin), *v = &v_(j, j);
      Index size = m_ - j;
      while (v[size - 1] == 0) --size;
      Index end = tau == 0 ? j : reach;
      while (end > j + 1 &&
             std::count(&columns_(end - 1, j), &columns_(end - 1, j) + size, 0) == size)
        --end;
      for (Index col = j + 1; col < end; ++col) {
        T* const column = &columns_(col, j);
        AddScaled(column, v, -tau * static_cast<T>(LongDot(v, column, size)), size);
      }
    }
    return reach;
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
                     // Q's columns within the panel are still zero below it.
                     const Index early = std::clamp<Index>(panel.end - own.begin, 0, x.rows);
                     Gemm(x.Block(0, 0, early, v.rows), v.Cols(0, v.rows).Transposed(),
                          dots.Rows(0, early), {}, scratch);
                     Gemm(x.Rows(early, x.rows - early), v.Transposed(),
                          dots.Rows(early, x.rows - early), {}, scratch);
                     Gemm(dots, t, weights, {}, scratch);
                     Gemm(weights, v, x, Update<T>::Subtract(), scratch);
                   });
  }

  const BlockAlgebra<T>& algebra_;
  const Index m_, steps_, panel_width_;
  const Matrix<T> v_, t_transposed_;
  const Matrix<T> columns_;  // A^T, which becomes R^T. Afterwards Q^T.
  const Matrix<T> dots_, weights_;
  T* const column_sizes_;
};

}  // namespace mxop::MXOP_TARGET
