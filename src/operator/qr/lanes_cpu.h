// Householder QR of small matrices, one in each SIMD lane and without a branch on their values.
#pragma once

#include "kernel/cpu/lane_algebra.h"
#include "operator/qr/qr.h"

namespace mxop::MXOP_TARGET {

template <class T>
class LaneFactoriser {
  using V = Vec<T>;
  using Algebra = LaneAlgebra<T>;

 public:
  LaneFactoriser(const QrForward<cpu, T>& job, Algebra, Arena& arena)
      : job_(job),
        a_(Algebra::Staging(arena, job.m(), job.n())),
        q_(Algebra::Staging(arena, a_.rows, job.q.tensor.size(2))),
        r_(Algebra::Staging(arena, q_.cols, a_.cols)),
        steps_(std::min(a_.rows, a_.cols)),
        column_sizes_(arena.Take<V>(a_.cols)),
        tau_(arena.Take<V>(steps_)) {}

  void operator()(Range items) const {
    if (job_.transposed) {  // Q is then as large as A.
      Algebra::Copy(Algebra::Read(job_.a, items, RowMajor(q_.data, a_.cols, a_.rows)).Transposed(),
                    a_);
    } else {
      Algebra::Read(job_.a, items, a_);
    }
    NormaliseColumns();
    Mask<T> negative_zero{};
    for (Index j = 0; j < steps_; ++j) negative_zero |= IsNegativeZero(a_(j, j));
    const bool like_lapack = Any(negative_zero);
    for (Index j = 0; j < steps_; ++j) {
      FindReflector(j);
      like_lapack ? Reflect<true>(j, a_, j + 1) : Reflect<false>(j, a_, j + 1);
    }
    Algebra::Write(job_.r, items, r_, [&](const auto&, bool) { FormR(); });
    Algebra::Write(job_.q, items, q_, [&](const auto&, bool) { FormQ(); });
  }

 private:
  // Has add(i, sums) add each row below j. The rounding errors of equal terms all go one way, so a
  // long column goes in runs: otherwise two constant columns would look independent.
  template <int kCount, class Add>
  MXOP_INLINE void SumBelow(Index j, V (&totals)[kCount], const Add& add) const {
    constexpr Index kRun = 64;
    Index i = j + 1;
    for (const Index end = std::min(i + kRun, a_.rows); i < end; ++i) add(i, totals);
    while (i < a_.rows) {
      V sums[kCount] = {};
      for (const Index end = std::min(i + kRun, a_.rows); i < end; ++i) add(i, sums);
      MXOP_UNROLL
      for (int c = 0; c < kCount; ++c) totals[c] += sums[c];
    }
  }

  V LargestInColumn(Index col, Index first_row) const {
    V largest{};
    for (Index i = first_row; i < a_.rows; ++i) largest = Max(Abs(a_(i, col)), largest);
    return largest;
  }

  // Scaling a column of A scales that of R, and nothing else.
  void NormaliseColumns() const {
    for (Index j = 0; j < a_.cols; ++j) {
      const V scale = NormalisingPowerOfTwo(LargestInColumn(j, 0));
      for (Index i = 0; i < a_.rows; ++i) a_(i, j) *= scale;
      column_sizes_[j] = NormalisingPowerOfTwo(scale);
    }
  }

  // Leaves beta on the diagonal and v's tail below it. What is left of a column may be far smaller
  // than the column was, so it is scaled again before it is squared.
  void FindReflector(Index j) const {
    const V largest_in_tail = LargestInColumn(j, j + 1);
    const V scale = NormalisingPowerOfTwo(Max(Abs(a_(j, j)), largest_in_tail));
    const V head = a_(j, j) * scale;
    V squares[1] = {};
    SumBelow(j, squares, [&](Index i, V* sums) MXOP_INLINE_LAMBDA {
      a_(i, j) *= scale;
      sums[0] += a_(i, j) * a_(i, j);
    });
    const V length = CopySign(Sqrt(head * head + squares[0]), head);
    const Reflector<V> reflector = MakeReflector(head, length, largest_in_tail + squares[0] == 0);
    for (Index i = j + 1; i < a_.rows; ++i) a_(i, j) *= reflector.tail_factor;
    a_(j, j) = reflector.beta * NormalisingPowerOfTwo(scale);
    tau_[j] = reflector.tau;
  }

  // The ends of the rows and of the columns that LAPACK's reflector j touches: see qr.h.
  struct Reach {
    V rows, cols;
  };
  Reach ReachOf(Index j) const {
    V rows = Splat<T>(j + 1), cols{};
    for (Index i = j + 1; i < a_.rows; ++i) rows = a_(i, j) != 0 ? Splat<T>(i + 1) : rows;
    for (Index col = j + 1; col < a_.cols; ++col) {
      for (Index i = j; i < a_.rows; ++i) {
        cols = (a_(i, col) != 0) & (static_cast<T>(i) < rows) ? Splat<T>(col + 1) : cols;
      }
    }
    return {tau_[j] != 0 ? rows : V{}, cols};
  }

  // Applies reflector j to the columns of `target` from `first_col` on.
  template <bool kLikeLapack>
  void Reflect(Index j, const Matrix<V>& target, Index first_col) const {
    const Reach reach = kLikeLapack ? ReachOf(j) : Reach{};
    const auto subtract = [&](Index i, Index col, V amount) MXOP_INLINE_LAMBDA {
      const Mask<T> touched = (static_cast<T>(i) < reach.rows) & (static_cast<T>(col) < reach.cols);
      target.Row(i)[col] -= kLikeLapack ? (touched ? amount : V{}) : amount;
    };
    InRegisterBlocks(first_col, target.cols, [&](auto width, Index col) {
      constexpr int kWidth = width;
      V dots[kWidth];
      MXOP_UNROLL
      for (int c = 0; c < kWidth; ++c) dots[c] = target.Row(j)[col + c] + 0;
      SumBelow(j, dots, [&](Index i, V* sums) MXOP_INLINE_LAMBDA {
        MXOP_UNROLL
        for (int c = 0; c < kWidth; ++c) sums[c] += a_.Row(i)[j] * target.Row(i)[col + c];
      });
      MXOP_UNROLL
      for (int c = 0; c < kWidth; ++c) subtract(j, col + c, dots[c] *= tau_[j]);
      for (Index i = j + 1; i < target.rows; ++i) {
        const V v = a_.Row(i)[j];
        MXOP_UNROLL
        for (int c = 0; c < kWidth; ++c) subtract(i, col + c, v * dots[c]);
      }
    });
  }

  // The sign of row j of R and of column j of Q.
  V Sign(Index j) const {
    const V one = Splat<T>(1);
    return job_.positive && j < steps_ ? CopySign(one, a_(j, j)) : one;
  }

  void FormR() const {
    for (Index i = 0; i < r_.rows; ++i) {
      const V sign = Sign(i);
      for (Index j = 0; j < r_.cols; ++j) {
        r_.Row(i)[j] = j < i ? V{} : a_.Row(i)[j] * sign * column_sizes_[j];
      }
    }
  }

  // Last reflector first: reflector j then meets only the columns from j on.
  void FormQ() const {
    std::fill_n(q_.data, q_.rows * q_.cols, V{});
    for (Index j = 0; j < q_.cols; ++j) q_(j, j) = Sign(j);
    for (Index j = steps_ - 1; j >= 0; --j) Reflect<false>(j, q_, j);
  }

  const QrForward<cpu, T>& job_;
  const Matrix<V> a_, q_, r_;
  const Index steps_;
  V* const column_sizes_;
  V* const tau_;
};

}  // namespace mxop::MXOP_TARGET
