// Copies between matrices of any layouts, on one thread.
#pragma once

#include "kernel/cpu/target.h"
#include "kernel/matrix.h"

namespace mxop::MXOP_TARGET {

// The stride along an axis of one element says nothing. With 1 there, a matrix is row-major if its
// col_stride is 1, and column-major if its row_stride is. A contiguous vector is both.
template <class T>
Matrix<T> WithUnitStrides(const Matrix<T>& m) {
  return {m.data, m.rows, m.cols, m.rows == 1 ? 1 : m.row_stride, m.cols == 1 ? 1 : m.col_stride};
}

template <class T>
void CopyMatrix(Matrix<T> source, Matrix<T> target, Update<T> update = {});

}  // namespace mxop::MXOP_TARGET
