// QR of one matrix at a time, by a tree over blocks of rows if it is very tall.
//
// Each block, a leaf, is factorised by one thread within its cache. The root is the first n rows of
// A above the leaves' R. It differs from A by a rotation of the other rows, which Householder's
// algorithm does not notice: so it has A's R, with LAPACK's signs. A leaf's rows of Q are its own Q
// times its n rows of the root's Q, which are an upper triangle.
#pragma once

#include "operator/qr/householder_cpu.h"

namespace mxop::MXOP_TARGET {

template <class T>
class BlockFactoriser {
 public:
  BlockFactoriser(const QrForward<cpu, T>& job, BlockAlgebra<T> algebra, Arena& arena)
      : job_(job),
        algebra_(std::move(algebra)),
        m_(job.m()),
        n_(std::min(job.m(), job.n())),
        q_cols_(job.q.tensor.size(2)),
        leaf_count_(CountLeaves()),
        root_(arena, leaf_count_ == 0 ? m_ : (leaf_count_ + 1) * n_, n_),
        scratch_(arena, root_.m, std::max(n_, q_cols_)),
        stack_(arena.TakeMatrix<T>(leaf_count_ == 0 ? 0 : root_.m, n_)),
        signs_(arena.Take<T>(q_cols_)) {
    for (Index leaf = 0; leaf < leaf_count_; ++leaf)
      leaves_.emplace_back(arena, RowsAt(leaf).size(), n_);
    for (Index i = 0; i < std::min<Index>(leaf_count_, algebra_.threads()); ++i) {
      const Index most_rows = CeilDiv(m_ - n_, leaf_count_);
      workers_.push_back({{arena, 1, RoundUp(most_rows, kLanes<T>)}, {arena, most_rows, n_}});
    }
  }

  void operator()(Range item) const {
    const Matrix<T> a = job_.A(item.begin).Cols(0, n_);
    if (leaf_count_ > 0) CopyMatrix(a.Rows(0, n_), stack_.Rows(0, n_));
    ForEachLeaf([&](const Householder<T>& leaf, Range rows, const Matrix<T>& in_stack) {
      leaf.Factorise(RowsOf(a, rows));
      leaf.FormR(in_stack, nullptr, false);
    });
    const Householder<T> root(algebra_, scratch_, root_);
    root.Factorise(leaf_count_ == 0 ? a : stack_);
    for (Index j = 0; j < q_cols_; ++j) {
      signs_[j] = job_.positive && j < n_ ? std::copysign(T{1}, root.Beta(j)) : 1;
    }
    if (job_.r.wanted()) {
      root.FormR(AsMatrix(job_.r.tensor, item.begin).Cols(0, n_), job_.positive ? signs_ : nullptr,
                 job_.r.adds());
    }
    const auto start_with_signs = [&](Index j, T* column) { column[j] = signs_[j]; };
    if (job_.n() > n_) return FinishWide(root.FormQTransposed(n_, start_with_signs), item);
    if (!job_.q.wanted()) return;

    const Matrix<T> q = AsMatrix(job_.q.tensor, item.begin);
    if (leaf_count_ == 0) return root.FormQ(q, job_.q.adds(), start_with_signs);
    root.FormQ(stack_, false, start_with_signs);
    CopyMatrix(stack_.Rows(0, n_), q.Rows(0, n_), Update<T>::AddIf(job_.q.adds()));
    ForEachLeaf([&](const Householder<T>& leaf, Range rows, const Matrix<T>& in_stack) {
      leaf.FormQ(RowsOf(q, rows), job_.q.adds(), [&](Index j, T* column) {
        for (Index i = 0; i <= j; ++i) column[i] = in_stack(i, j);
      });
    });
  }

 private:
  struct Worker {
    BlockAlgebra<T> algebra;
    HouseholderScratch<T> scratch;
  };

  // The columns beyond the square are neither transposed nor reflected: R has Q^T times them.
  void FinishWide(const Matrix<T>& q_transposed, Range item) const {
    algebra_.Put(q_transposed.Transposed(), job_.q, item);
    if (!job_.r.wanted()) return;
    const Index rest = job_.n() - n_;
    algebra_.Multiply(q_transposed, job_.A(item.begin).Cols(n_, rest),
                      AsMatrix(job_.r.tensor, item.begin).Cols(n_, rest),
                      Update<T>::AddIf(job_.r.adds()));
  }

  // None if a single one would hold the matrix.
  Index CountLeaves() const {
    constexpr Index kLeafBytes = 64 << 10;  // With its reflectors, well within L2.
    if (n_ == 0 || q_cols_ != n_ || m_ < kTreeAspect * n_) return 0;
    const Index rows = std::max<Index>(kTreeAspect * n_, kLeafBytes / (n_ * sizeof(T)));
    const Index count = RoundUp(std::max<Index>(1, m_ / rows), algebra_.threads());
    return count == 1 ? 0 : std::min(count, m_ / (4 * n_));
  }

  Range RowsAt(Index leaf) const {
    const Range share = Share(m_ - n_, leaf, leaf_count_);
    return {n_ + share.begin, n_ + share.end};
  }

  template <class Body>
  void ForEachLeaf(const Body& body) const {
    if (leaf_count_ == 0) return;
    ParallelFor(workers_.size(), leaf_count_, [&](Index leaf, int thread) {
      const Worker& own = workers_[thread];
      body(Householder<T>(own.algebra, own.scratch, leaves_[leaf]), RowsAt(leaf),
           stack_.Rows((leaf + 1) * n_, n_));
    });
  }

  const QrForward<cpu, T>& job_;
  const BlockAlgebra<T> algebra_;
  const Index m_, n_;  // Of a wide matrix, the leading square.
  const Index q_cols_, leaf_count_;
  const Reflectors<T> root_;  // Without leaves, the root is A.
  const HouseholderScratch<T> scratch_;
  const Matrix<T> stack_;  // The root, and afterwards its Q.
  T* const signs_;
  std::vector<Reflectors<T>> leaves_;
  std::vector<Worker> workers_;
};

}  // namespace mxop::MXOP_TARGET
