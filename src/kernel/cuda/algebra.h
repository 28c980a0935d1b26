// The algebras of kernel/cpu/batch.h on a GPU, for the formulas that both devices share.
#pragma once

#include "kernel/cuda/gemm.h"
#include "kernel/cuda/launch.h"

namespace mxop::cuda {

// Overwrites one column of `z` with inverse(u) times it.
template <class T>
__device__ void BackSubstitute(const Matrix<T>& u, const Matrix<T>& z, Index col) {
  for (Index i = u.rows - 1; i >= 0; --i) {
    T sum = z(i, col);
    for (Index j = u.rows - 1; j > i; --j) sum -= u(i, j) * z(j, col);
    z(i, col) = sum / u(i, i);
  }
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
    Assign(c, [&](Index i, Index j) {
      T sum = 0;
      for (Index k = 0; k < a.cols; ++k) sum += a(i, k) * b(k, j);
      return update.Apply(sum, c(i, j));
    });
  }

  __device__ void SolveUpper(const Matrix<T>& u, const Matrix<T>& z) const {
    Spread(Team(), 0, z.cols, [&](Index col) { BackSubstitute(u, z, col); });
    Team().Sync();
  }
};

// From the host, on the whole device and on cuBLAS.
template <class T>
struct DeviceAlgebra {
  using Scalar = T;
  static constexpr Index kThinnestSlice = 512;  // Thinner ones would cost more in launches.
  const Device& device;

  // To find out, the host would have to wait for the device.
  template <class Condition>
  bool MayHold(Condition) const {
    return true;
  }

  template <class Value>
  void Assign(const Matrix<T>& target, Value value) const {
    cuda::Assign(device, target, value);
  }

  void Copy(const Matrix<T>& source, const Matrix<T>& target, Update<T> update = {}) const {
    cuda::Copy(device, source, target, update);
  }

  void Multiply(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c,
                Update<T> update = {}) const {
    Gemm(device, a, b, c, update);
  }

  void SolveUpper(const Matrix<T>& u, const Matrix<T>& z) const {
    constexpr Index kRows = 32;
    for (Index end = u.rows; end > 0; end -= kRows) {
      const Index first = std::max<Index>(0, end - kRows), rows = end - first;
      const Matrix<T> diagonal = u.Block(first, first, rows, rows), solved = z.Rows(first, rows);
      ForEach<Thread>(device, z.cols,
                      [=] __device__(Thread, Index col) { BackSubstitute(diagonal, solved, col); });
      Gemm(device, u.Block(0, first, first, rows), solved, z.Rows(0, first), Update<T>::Subtract());
    }
  }
};

}  // namespace mxop::cuda
