// Copies the GEMM's right operand into panels.
#include "kernel/cpu/gemm.h"
#include "kernel/cpu/transpose.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class T>
void PackRowMajor(const Matrix<T>& matrix, T* buffer) {
  const Index whole = matrix.cols / kPanelWidth<T> * kPanelWidth<T>;
  const Index rows = matrix.rows, cols = matrix.cols;
  // A few rows at a time: one row alone would scatter single cache lines over all panels.
  constexpr Index kRowGroup = 8;
  for (Index first = 0; first < rows; first += kRowGroup) {
    const Index last = std::min(rows, first + kRowGroup);
    for (Index col = 0; col < cols; col += kPanelWidth<T>) {
      for (Index row = first; row < last; ++row) {
        const T* source = matrix.Row(row) + col;
        T* target = buffer + col * rows + row * kPanelWidth<T>;
        MXOP_UNROLL
        for (int i = 0; i < kPanelWidth<T>; i += kLanes<T>) {
          if (col < whole) {
            Store(target + i, Load(source + i));
          } else if (col + i < cols) {
            Store(target + i, Load(source + i, cols - col - i));
          }
        }
      }
    }
  }
}

template <class T>
void PackColumnMajor(const Matrix<T>& matrix, T* buffer) {
  const Index rows = matrix.rows, stride = matrix.col_stride;
  for (Index col = 0; col < matrix.cols; col += kLanes<T>) {
    const Index width = std::min<Index>(kLanes<T>, matrix.cols - col);
    const T* source = &matrix(0, col);
    T* panel = buffer + col / kPanelWidth<T> * kPanelWidth<T> * rows + col % kPanelWidth<T>;
    ForEachVector<T>(rows, [=](Index row, Index count) MXOP_INLINE_LAMBDA {
      Vec<T> square[kLanes<T>];
      LoadTransposed(source + row, stride, width, count, square);
      MXOP_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) {
        if (i < count) Store(panel + (row + i) * kPanelWidth<T>, square[i]);
      }
    });
  }
}

}  // namespace

template <class T>
Panels<T> Pack(const Matrix<T>& matrix, T* buffer) {
  if (matrix.rows > 0)
    (matrix.col_stride == 1 ? PackRowMajor<T> : PackColumnMajor<T>)(matrix, buffer);
  return {buffer, matrix.rows, matrix.cols, kPanelWidth<T>, matrix.rows * kPanelWidth<T>};
}

template Panels<float> Pack(const Matrix<float>&, float*);
template Panels<double> Pack(const Matrix<double>&, double*);

}  // namespace mxop::MXOP_TARGET
