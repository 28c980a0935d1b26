// Runs a kernel over a batch of matrices.
//
// A kernel is a class template over an "algebra", LaneAlgebra for small matrices or BlockAlgebra
// for large ones, so that a formula is written once for both. An algebra has:
//
//   Scalar, Element                   the type, and what a Matrix holds: a vector of lanes, or one
//   Staging(arena, rows, cols)        the memory that Read and Write need
//   Read(batch, items, staging)       returns the items as one Matrix, which must not be changed
//   Write(result, items, staging, f)  has f(target, add) compute the items, if they are wanted
//   Put(source, result, items)        the same for items that are at hand, in lanes in a Staging
//   Assign(target, f)                 sets each element of a row-major matrix to f(row, col)
//   MayHold(f)                        false only if f() is false for all of the matrices
//   Expect(lookahead)                 names memory that the next items will need
//   Multiply, Copy                    update a target
//   Solve(matrix, triangle, z)        overwrites a row-major z with the triangle's inverse times z
//   PermuteRows(order, inversely, source, target)
//                                     row i of the target is row order(0, i) of the source, or the
//                                     other way round. Both are row-major.
//
// Each thread gets its own Kernel(job, algebra, arena) and calls it with ranges of at most
// Algebra::kMatrices items. The workspace therefore does not depend on the size of the batch.
#pragma once

#include "kernel/cpu/block_algebra.h"
#include "kernel/cpu/lane_algebra.h"

namespace mxop::MXOP_TARGET {

struct BatchSize {
  Index matrices, rows, cols;
  double products = 2;  // The work for one matrix, in products with a square of its shorter side.

  // The side of a square matrix with as many elements.
  double Side() const { return std::sqrt(1.0 * rows * cols); }
  // Multiply-adds. Moving an element in and out costs about as much as eight.
  double Operations() const {
    return products * matrices * rows * cols * (std::min(rows, cols) + 8);
  }
};

// `largest_side` is where the two algebras meet on a batch that fills its vectors. Empty lanes cost
// as much as full ones, which moves that point down.
template <class T>
bool PreferLanes(BatchSize size, PerType largest_side) {
  const double filled = (size.matrices + 1.0) / (RoundUp(size.matrices, kLanes<T>) + 1);
  return size.Side() <= largest_side.For<T>() * filled;
}
inline constexpr PerType kNeverInLanes{-1, -1};

// The matrix after `items`, if there is one.
template <class T>
Span NextMatrix(const Tensor<cpu, 3, T>& batch, Range items) {
  return items.end < batch.size(0) ? MemoryOf(AsMatrix(batch, items.end)) : Span{};
}

// Calls collect(kernel) for each kernel in the end.
template <template <class> class Kernel, class Algebra, class Job, class Collect>
void RunBatchWith(const Job& job, const Device& device, BatchSize size, const Collect& collect) {
  constexpr Index kVector = kLanes<typename Algebra::Scalar>;
  const Index groups = CeilDiv(size.matrices, Algebra::kMatrices);
  const int threads = ThreadsFor(device.threads, size.Operations() / kVector, device.threads);
  // Threads that take whole matrices never wait for each other. They share single matrices only if
  // more than a third of them would otherwise be idle.
  const bool share = Algebra::kMatrices == 1 && 3 * groups < 2 * RoundUp(groups, threads);
  const int workers = share ? 1 : std::min<Index>(groups, threads);
  // Kernels may pad to whole vectors, and put two matrices side by side.
  const Index largest_size = 2 * RoundUp(std::max(size.rows, size.cols), kVector);
  auto kernels = CarveWorkspace(device, [&](Arena& arena) {
    return ForEachThread(arena, workers, [&](Arena& own) {
      return Kernel<Algebra>(job, Algebra(own, share ? threads : 1, largest_size), own);
    });
  });
  ParallelFor(workers, groups, [&](Index group, int worker) {
    const Index first = group * Algebra::kMatrices;
    kernels[worker](Range{first, std::min(size.matrices, first + Algebra::kMatrices)});
  });
  for (const Kernel<Algebra>& kernel : kernels) collect(kernel);
}

inline constexpr auto kCollectNothing = [](const auto&) {};

template <template <class> class Kernel, class T, class Job,
          class Collect = decltype(kCollectNothing)>
void RunBatch(const Job& job, const Device& device, BatchSize size, PerType largest_side_in_lanes,
              const Collect& collect = kCollectNothing) {
  if (size.matrices == 0) return;
  if (PreferLanes<T>(size, largest_side_in_lanes)) {
    RunBatchWith<Kernel, LaneAlgebra<T>>(job, device, size, collect);
  } else {
    RunBatchWith<Kernel, BlockAlgebra<T>>(job, device, size, collect);
  }
}

}  // namespace mxop::MXOP_TARGET
