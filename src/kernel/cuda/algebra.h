// The algebras of kernel/cpu/batch.h on a GPU, for the formulas that both devices share.
#pragma once

#include "kernel/cuda/gemm.h"
#include "kernel/cuda/launch.h"
#include "kernel/cuda/rows.h"

namespace mxop::cuda {

// Overwrites one column of `z` with the triangle's inverse times it.
template <class T>
__device__ void Substitute(const Matrix<T>& matrix, Triangle triangle, const Matrix<T>& z,
                           Index col) {
  for (Index step = 0; step < matrix.rows; ++step) {
    const Index i = triangle.RowAt(step, matrix.rows);
    T sum = z(i, col);
    for (Index earlier = 0; earlier < step; ++earlier) {
      const Index j = triangle.RowAt(earlier, matrix.rows);
      sum -= matrix(i, j) * z(j, col);
    }
    z(i, col) = triangle.unit ? sum : sum / matrix(i, i);
  }
}

// Moves one element for an algebra's PermuteRows.
template <class T>
__device__ void MovePermuted(const Matrix<T>& order, bool inversely, const Matrix<T>& source,
                             const Matrix<T>& target, Index i, Index j) {
  const auto other = static_cast<Index>(order(0, i));
  target(inversely ? other : i, j) = source(inversely ? i : other, j);
}

// Inside a kernel, on one team. Each operation ends with a Sync.
template <class Team, class T>
struct TeamAlgebra {
  using Scalar = T;
  // Slices of a triangle would leave members idle.
  static constexpr Index kThinnestSlice = 64;

  template <class Condition>
  __device__ bool MayHold(Condition condition) const {
    return condition();
  }

  template <class Value>
  __device__ void Assign(const Matrix<T>& target, Value value) const {
    SpreadMatrix(Team(), target.rows, target.cols,
                 [&](Index i, Index j) { target(i, j) = value(i, j); });
    Team().Sync();
  }

  __device__ void Copy(const Matrix<T>& source, const Matrix<T>& target,
                       Update<T> update = {}) const {
    Assign(target, [&](Index i, Index j) { return update.Apply(source(i, j), target(i, j)); });
  }

  __device__ void Multiply(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c,
                           Update<T> update = {}) const {
    if (a.cols > Block::kSize && c.rows * c.cols < Block::kSize) {  // A few long sums.
      SpreadOverParts(Team(), 0, c.rows * c.cols, [&](auto part, Index element) {
        const Index i = element / c.cols, j = element % c.cols;
        const T sum = LongSum<T>(part, 0, a.cols, [&](Index k) { return a(i, k) * b(k, j); });
        if (part.rank() == 0) c(i, j) = update.Apply(sum, c(i, j));
      });
      return Team().Sync();
    }
    Assign(c, [&](Index i, Index j) {
      T sum = 0;
      for (Index k = 0; k < a.cols; ++k) sum += a(i, k) * b(k, j);
      return update.Apply(sum, c(i, j));
    });
  }

  __device__ void Solve(const Matrix<T>& matrix, Triangle triangle, const Matrix<T>& z) const {
    const Team team;
    if (4 * z.cols >= z.rows) {
      Spread(team, 0, z.cols, [&](Index col) { Substitute(matrix, triangle, z, col); });
      return team.Sync();
    }
    // A member for each column would leave most idle. So each solved row goes to all later ones.
    for (Index step = 0; step < z.rows; ++step) {
      const Index k = triangle.RowAt(step, z.rows);
      if (!triangle.unit)
        Assign(z.Rows(k, 1), [&](Index, Index j) { return z(k, j) / matrix(k, k); });
      SpreadMatrix(team, z.rows - step - 1, z.cols, [&](Index later, Index j) {
        const Index i = triangle.RowAt(step + 1 + later, z.rows);
        z(i, j) -= matrix(i, k) * z(k, j);
      });
      team.Sync();
    }
  }

  __device__ void PermuteRows(const Matrix<T>& order, bool inversely, const Matrix<T>& source,
                              const Matrix<T>& target) const {
    SpreadMatrix(Team(), target.rows, target.cols,
                 [&](Index i, Index j) { MovePermuted(order, inversely, source, target, i, j); });
    Team().Sync();
  }
};

// From the host, on the whole device and on cuBLAS. Each operation takes `count` matrices at once:
// the one that it is given, and those that follow by its item_stride.
template <class T>
struct DeviceAlgebra {
  using Scalar = T;
  static constexpr Index kThinnestSlice = 512;  // Thinner ones would cost more in launches.
  const Device& device;
  Index count = 1;

  // To find out, the host would have to wait for the device.
  template <class Condition>
  bool MayHold(Condition) const {
    return true;
  }

  // value.Item(i) is the same function of the i-th matrices.
  template <class Value>
  void Assign(const Matrix<T>& target, Value value) const {
    ForEachElement(device, count, target.rows, target.cols,
                   [=] __device__(Index item, Index i, Index j) {
                     target.Item(item)(i, j) = value.Item(item)(i, j);
                   });
  }

  void Copy(const Matrix<T>& source, const Matrix<T>& target, Update<T> update = {}) const {
    CopyEach(source, target, count, update);
  }

  void CopyEach(const Matrix<T>& source, const Matrix<T>& target, Index matrices,
                Update<T> update = {}) const {
    cuda::Copy(device, source, target, update, matrices);
  }

  void Multiply(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c,
                Update<T> update = {}) const {
    Multiply(a, b, c, update, {count, a.item_stride, b.item_stride, c.item_stride});
  }

  void Multiply(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, Update<T> update,
                Repeat repeat) const {
    Gemm(device, a, b, c, update, repeat);
  }

  void Solve(const Matrix<T>& matrix, Triangle triangle, const Matrix<T>& z) const {
    constexpr Index kRows = 32;
    for (Index left = matrix.rows; left > 0; left -= kRows) {
      const Index rows = std::min(left, +kRows), later = left - rows;
      const Index first = triangle.lower ? matrix.rows - left : later;
      const Index first_later = triangle.lower ? first + rows : 0;
      const Matrix<T> solved = z.Rows(first, rows);
      SolveInShared(matrix.Block(first, first, rows, rows), triangle, solved);
      Multiply(matrix.Block(first_later, first, later, rows), solved, z.Rows(first_later, later),
               Update<T>::Subtract());
    }
  }

  // For a few rows. Substitution reads back what it has just written, which takes hundreds of
  // cycles in global memory.
  void SolveInShared(const Matrix<T>& matrix, Triangle triangle, const Matrix<T>& z) const {
    constexpr Index kCols = 128;  // With 32 rows of double, this fits any GPU.
    const Index tiles = CeilDiv(z.cols, kCols);
    const auto solve = [=] __device__(Block, Index i) {
      const TeamAlgebra<Block, T> algebra;
      const Index item = i / tiles, first = i % tiles * kCols;
      const Matrix<T> home = z.Item(item).Cols(first, std::min(z.cols - first, +kCols));
      TeamArena<T> arena(SharedScratch<T>());
      const Matrix<T> factor = arena.template TakeMatrix<T>(z.rows, z.rows);
      const Matrix<T> tile = arena.template TakeMatrix<T>(z.rows, home.cols);
      algebra.Copy(matrix.Item(item), factor);
      algebra.Copy(home, tile);
      algebra.Solve(factor, triangle, tile);
      algebra.Copy(tile, home);
    };
    const Index elements = z.rows * ((z.rows | 1) + (std::min(z.cols, +kCols) | 1));
    ForEach<Block>(device, count * tiles, solve, {1, kMostBlocks, elements * Index{sizeof(T)}});
  }

  void PermuteRows(const Matrix<T>& order, bool inversely, const Matrix<T>& source,
                   const Matrix<T>& target) const {
    ForEachElement(
        device, count, target.rows, target.cols, [=] __device__(Index item, Index i, Index j) {
          MovePermuted(order.Item(item), inversely, source.Item(item), target.Item(item), i, j);
        });
  }
};

}  // namespace mxop::cuda
