#include "kernel/cpu/copy.h"

#include "kernel/cpu/rows.h"
#include "kernel/cpu/transpose.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class T>
void CopyColumnMajor(const Matrix<T> source, const Matrix<T> target, const Update<T> update) {
  // Bands of a few cache lines, so that both matrices are used in whole lines.
  constexpr Index kBand = 32;
  for (Index band = 0; band < target.rows; band += kBand) {
    const Index band_rows = std::min(kBand, target.rows - band);
    ForEachVector<T>(target.cols, [=](Index col, Index width) MXOP_INLINE_LAMBDA {
      ForEachVector<T>(band_rows, [=](Index row, Index height) MXOP_INLINE_LAMBDA {
        Vec<T> square[kLanes<T>];
        LoadTransposed(&source(band + row, col), source.col_stride, width, height, square);
        MXOP_UNROLL
        for (int i = 0; i < kLanes<T>; ++i) {
          if (i >= height) break;
          T* place = target.Row(band + row + i) + col;
          const Vec<T> value = update.factor * square[i];
          Store(place, update.add ? Load(place, width) + value : value, width);
        }
      });
    });
  }
}
}  // namespace

template <class T>
void CopyMatrix(Matrix<T> source, Matrix<T> target, Update<T> update) {
  if (source.IsDenseRowMajor() && target.IsDenseRowMajor()) {
    return PutScaled(target.data, source.data, update.factor, target.rows * target.cols,
                     update.add);
  }
  source = WithUnitStrides(source), target = WithUnitStrides(target);
  if (target.col_stride != 1 || (target.cols == 1 && target.row_stride == 1)) {
    source = source.Transposed(), target = target.Transposed();
  }
  if (target.col_stride == 1 && source.col_stride == 1) {
    for (Index i = 0; i < target.rows; ++i) {
      PutScaled(target.Row(i), source.Row(i), update.factor, target.cols, update.add);
    }
  } else if (target.col_stride == 1 && source.row_stride == 1 && target.rows > 1) {
    CopyColumnMajor(source, target, update);
  } else {
    for (Index i = 0; i < target.rows; ++i) {
      for (Index j = 0; j < target.cols; ++j)
        target(i, j) = update.Apply(source(i, j), target(i, j));
    }
  }
}

template void CopyMatrix(Matrix<float>, Matrix<float>, Update<float>);
template void CopyMatrix(Matrix<double>, Matrix<double>, Update<double>);

}  // namespace mxop::MXOP_TARGET
