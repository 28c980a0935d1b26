// Linear algebra on one matrix at a time, in blocks on the GEMM and on one or more threads.
// See kernel/cpu/batch.h for the interface that this shares with LaneAlgebra.
#pragma once

#include <vector>

#include "kernel/cpu/copy.h"
#include "kernel/cpu/gemm.h"
#include "kernel/cpu/threads.h"

namespace mxop::MXOP_TARGET {

template <class T>
class BlockAlgebra {
 public:
  using Scalar = T;
  using Element = T;
  static constexpr Index kMatrices = 1;
  static constexpr Index kThinnestSlice = 32;  // That a product is still efficient on.

  BlockAlgebra(Arena& arena, int threads, Index largest_size)
      : scratch_(TakeGemmScratch<T>(arena, threads, largest_size)) {}

  // Matrices are read and written where they lie, so staging takes no memory.
  static Matrix<T> Staging(Arena&, Index, Index) { return {}; }

  static Matrix<T> Read(const Tensor<cpu, 3, T>& batch, Range items, const Matrix<T>&) {
    return AsMatrix(batch, items.begin);
  }

  void Put(const Matrix<T>& source, const Result<cpu, 3, T>& result, Range items) const {
    if (!result.wanted()) return;
    Copy(source, AsMatrix(result.tensor, items.begin), Update<T>::AddIf(result.adds()));
  }

  template <class Compute>
  static void Write(const Result<cpu, 3, T>& result, Range items, const Matrix<T>&,
                    const Compute& compute) {
    if (result.wanted()) compute(AsMatrix(result.tensor, items.begin), result.adds());
  }

  template <class Value>
  void Assign(const Matrix<T>& target, const Value& value) const {
    Split(target.rows, 1, 0.5 * target.rows * target.cols, [&](Range rows, const auto&) {
      for (Index i = rows.begin; i < rows.end; ++i) {
        T* row = target.Row(i);
        for (Index j = 0; j < target.cols; ++j) row[j] = value(i, j);
      }
    });
  }

  template <class Condition>
  static bool MayHold(const Condition& condition) {
    return condition();
  }

  void Multiply(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, Update<T> update = {},
                Repeat repeat = {}) const {
    if (threads() > 1 && repeat.count == 1) return ParallelGemm(a, b, c, update, scratch_);
    Gemm(a, b, c, update, scratch_[0], repeat, lookahead_);
    lookahead_ = {};
  }

  // Has the next product fetch this memory, if it is small enough to stay in the cache until then.
  void Expect(const Lookahead& lookahead) const {
    constexpr Index kFitsBesideTheOperands = 128 << 10;
    if (lookahead[0].bytes <= kFitsBesideTheOperands) lookahead_ = lookahead;
  }

  void Copy(const Matrix<T>& source, const Matrix<T>& target, Update<T> update = {}) const;

  // The same for `matrices` of them, each an item_stride after the last.
  void CopyEach(const Matrix<T>& source, const Matrix<T>& target, Index matrices,
                Update<T> update = {}) const {
    for (Index i = 0; i < matrices; ++i) Copy(source.Item(i), target.Item(i), update);
  }

  void Solve(const Matrix<T>& matrix, Triangle triangle, const Matrix<T>& z) const;

  void PermuteRows(const Matrix<T>& order, bool inversely, const Matrix<T>& source,
                   const Matrix<T>& target) const;

  int threads() const { return scratch_.size(); }

  // Calls body(share, scratch) on as many threads as `operations` are worth. The shares cover
  // [0, count), cut at multiples of `grain`.
  template <class Body>
  void Split(Index count, Index grain, double operations, const Body& body) const {
    const int threads = ThreadsFor(scratch_.size(), operations, CeilDiv(count, grain));
    Parallel(threads, [&](int t) { body(Share(count, t, threads, grain), scratch_[t]); });
  }

 private:
  std::vector<GemmScratch<T>> scratch_;
  mutable Lookahead lookahead_{};
};

// BlockAlgebra::Solve on one thread.
template <class T>
void SolveTriangle(const Matrix<T>& matrix, Triangle triangle, const Matrix<T>& z,
                   const GemmScratch<T>& scratch);

}  // namespace mxop::MXOP_TARGET
