// A strided matrix view: blocks and transposes cost nothing.
#pragma once

#include "kernel/tensor.h"

namespace mxop {

template <class T>
struct Matrix {
  T* data;
  Index rows, cols;
  Index row_stride, col_stride;
  Index item_stride = 0;  // For the first of a batch that is taken at once.

  MXOP_SHARED T& operator()(Index row, Index col) const {
    return data[row * row_stride + col * col_stride];
  }
  MXOP_SHARED T* Row(Index row) const { return data + row * row_stride; }

  MXOP_SHARED Matrix Transposed() const {
    return {data, cols, rows, col_stride, row_stride, item_stride};
  }
  MXOP_SHARED Matrix Block(Index row, Index col, Index height, Index width) const {
    return {data + row * row_stride + col * col_stride,
            height,
            width,
            row_stride,
            col_stride,
            item_stride};
  }
  MXOP_SHARED Matrix Shifted(Index elements) const {
    return {data + elements, rows, cols, row_stride, col_stride, item_stride};
  }
  MXOP_SHARED Matrix Item(Index item) const { return Shifted(item * item_stride); }
  MXOP_SHARED Matrix Rows(Index first, Index count) const { return Block(first, 0, count, cols); }
  MXOP_SHARED Matrix Cols(Index first, Index count) const { return Block(0, first, rows, count); }

  // Whether the elements lie one after the other: row by row, or that or column by column.
  MXOP_SHARED bool IsDenseRowMajor() const {
    return (cols == 1 || col_stride == 1) && (rows == 1 || row_stride == cols);
  }
  bool IsDense() const { return IsDenseRowMajor() || Transposed().IsDenseRowMajor(); }
};

// Of an element, which may be a vector of lanes.
template <class E>
MXOP_SHARED E Magnitude(E value) {
  return value < 0 ? -value : value;
}

// Which part of a square matrix a triangular solve reads.
struct Triangle {
  bool lower;
  bool unit;  // Whether the diagonal counts as ones.
  // Whether each element of the solution loses its terms one by one: see Update. It is slower.
  bool term_by_term = false;

  MXOP_SHARED static Triangle Upper() { return {false, false}; }
  MXOP_SHARED static Triangle UnitLower() { return {true, true}; }
  MXOP_SHARED Triangle TermByTerm() const { return {lower, unit, true}; }
  MXOP_SHARED Triangle Transposed() const { return {!lower, unit}; }
  // The row that is solved for in this step, of `rows`.
  MXOP_SHARED Index RowAt(Index step, Index rows) const { return lower ? step : rows - 1 - step; }
};

// How a result enters its target: target = factor * result, or target += factor * result.
template <class T>
struct Update {
  bool add = false;
  T factor = 1;
  // Whether a product's terms enter the target one by one, and not as their sum. Only the CPU's
  // GEMM tells the two apart.
  bool term_by_term = false;

  MXOP_SHARED static Update Add() { return AddIf(true); }
  MXOP_SHARED static Update AddIf(bool wanted) { return {wanted, 1}; }
  MXOP_SHARED static Update Subtract() { return Add().Negated(); }
  MXOP_SHARED static Update SubtractTermByTerm() { return {true, -1, true}; }
  MXOP_SHARED Update Negated() const { return {add, -factor, term_by_term}; }

  // `old` is read only if it is added to.
  template <class Old>
  MXOP_SHARED T Apply(T result, const Old& old) const {
    return add ? old + factor * result : factor * result;
  }
};

// Repeats a product on matrices that lie these numbers of elements apart.
struct Repeat {
  Index count = 1;
  Index a_stride = 0, b_stride = 0, c_stride = 0;

  // For the same products, as c^T = b^T a^T.
  Repeat Transposed() const { return {count, b_stride, a_stride, c_stride}; }
};

// The Update of an algebra's products and copies.
template <class Algebra>
using UpdateOf = Update<typename Algebra::Scalar>;

template <class T>
MXOP_SHARED Matrix<T> RowMajor(T* data, Index rows, Index cols) {
  return {data, rows, cols, cols, 1};
}

template <class Xpu, class T>
MXOP_SHARED Matrix<T> AsMatrix(const Tensor<Xpu, 2, T>& tensor) {
  return RowMajor(tensor.dptr_, tensor.size(0), tensor.size(1));
}

// One matrix of a batch.
template <class Xpu, class T>
MXOP_SHARED Matrix<T> AsMatrix(const Tensor<Xpu, 3, T>& batch, Index item) {
  const Index rows = batch.size(1), cols = batch.size(2);
  return Matrix<T>{batch.dptr_, rows, cols, cols, 1, rows * cols}.Item(item);
}

}  // namespace mxop
