// LAPACK's factorisations, of one column-major matrix at a time. No other file knows about
// cuSOLVER.
//
// None of them waits for the stream. cuSOLVER can turn a NaN into an ordinary number, so the caller
// must look for input that is not finite.
#pragma once

#include "kernel/device.h"
#include "kernel/matrix.h"
#include "kernel/workspace.h"

namespace mxop::cuda {

// Whether a batch of large matrices is better factorised one by one, and cuSOLVER can take them.
bool SuitsSolver(Index matrices, Index rows, Index cols);

// For matrices of one shape, whose columns lie as those of RunArena::TakeMatrix(cols, rows).
template <class T>
class Solver {
 public:
  // The elements of workspace for FactoriseQr and FormQ, and for FactoriseLu.
  static Index WorkForQr(const Device& device, Index rows, Index cols, Index q_cols);
  static Index WorkForLu(const Device& device, Index n);

  Solver(Arena& arena, Index work);

  // geqrf: R, and below it the reflectors.
  void FactoriseQr(const Device& device, const Matrix<T>& a, T* tau) const;
  // orgqr: the first `reflectors` columns hold those, and all become Q's.
  void FormQ(const Device& device, const Matrix<T>& q, Index reflectors, const T* tau) const;
  // getrf: step k has swapped row k with row swaps[k] - 1. `zero_pivot` becomes 0 if none was met.
  void FactoriseLu(const Device& device, const Matrix<T>& a, int* swaps, int* zero_pivot) const;

 private:
  T* work_;
  int work_size_;
  int* info_;  // Never read: for QR it only repeats that an argument was refused.
};

}  // namespace mxop::cuda
