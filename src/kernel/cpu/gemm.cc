#include "kernel/cpu/gemm.h"

#include <algorithm>

#include "kernel/cpu/rows.h"
#include "kernel/cpu/threads.h"
#include "kernel/cpu/tiles.h"
#include "kernel/cpu/transpose.h"

namespace mxop::MXOP_TARGET {
namespace {

// A strip of the left operand, kTileRows x kDepthBlock, stays in L1 beside one streaming panel.
constexpr Index kDepthBlock = 256;
template <class T>
constexpr Index kColBlock = kRightBlockBytes / (kDepthBlock * sizeof(T));
// Rows of a column-major left operand that are copied at once: three cache lines of floats.
constexpr Index kLeftCopyRows = 8 * kTileRows;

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

// A small row-major operand is as good as a packed one if its rows are whole vectors.
template <class T>
Panels<T> PackUnlessSmall(const Matrix<T>& b, T* buffer) {
  constexpr Index kHalfOfL1 = 16 << 10;
  const bool usable = b.col_stride == 1 && b.cols % kLanes<T> == 0 &&
                      b.rows * b.row_stride * static_cast<Index>(sizeof(T)) <= kHalfOfL1;
  return usable ? Panels<T>{b.data, b.rows, b.cols, b.row_stride, kPanelWidth<T>} : Pack(b, buffer);
}

// The columns of a large column-major `a` lie in different pages and often in the same cache set.
// Copies them closer together first.
template <class T>
void MultiplyColumnMajor(const Matrix<T>& a, const Panels<T>& b, const Matrix<T>& c,
                         Update<T> update, T* buffer) {
  for (Index row = 0; row < a.rows; row += kLeftCopyRows) {
    const Index height = std::min(kLeftCopyRows, a.rows - row);
    const Matrix<T> copy{buffer, height, a.cols, 1, kLeftCopyRows};
    for (Index col = 0; col < a.cols; ++col) {
      const T* source = &a(row, col);
      T* target = &copy(0, col);
      ForEachVector<T>(height, [=](Index i, Index n) { Store(target + i, Load(source + i, n)); });
    }
    Multiply(copy, b, c.Rows(row, height), update);
  }
}

// A tile would use one lane of each vector.
template <class T>
void DotRows(const Matrix<T>& a, const T* b, const Matrix<T>& c, Update<T> update) {
  for (Index row = 0; row < a.rows; ++row) {
    c(row, 0) = update.Apply(LongDot(a.Row(row), b, a.cols), c(row, 0));
  }
}

template <int kRows, int kVectors, class T>
MXOP_INLINE void MultiplySmallRows(const Matrix<T> a, const Panels<T> b, const Matrix<T> c,
                                   Update<T> update) {
  Vec<T> sums[kRows][kVectors] = {};
  for (Index k = 0; k < b.depth; ++k) {
    MXOP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec<T> right = Load(b.data + k * b.row_stride + v * kLanes<T>);
      MXOP_UNROLL
      for (int i = 0; i < kRows; ++i) sums[i][v] += a(i, k) * right;
    }
  }
  StoreTile(sums, c.data, c.row_stride, b.cols - (kVectors - 1) * kLanes<T>, update.add,
            update.factor);
}

// Eight sums hide the latency of an FMA.
template <int kVectors, int kRows = 8 / kVectors, class T>
MXOP_INLINE void MultiplySmallFrom(Index row, const Matrix<T>& a, const Panels<T>& b,
                                   const Matrix<T>& c, Update<T> update) {
  for (; row + kRows <= c.rows; row += kRows) {
    MultiplySmallRows<kRows, kVectors>(a.Rows(row, kRows), b, c.Rows(row, kRows), update);
  }
  if constexpr (kRows > 1) MultiplySmallFrom<kVectors, kRows / 2>(row, a, b, c, update);
}

}  // namespace

template <class T>
void MultiplySmall(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, Update<T> update) {
  alignas(64) T buffer[kLargestSmall<T> * kPanelWidth<T>];
  const Panels<T> right = PackUnlessSmall(b, buffer);
  if (c.cols <= kLanes<T>) return MultiplySmallFrom<1>(0, a, right, c, update);
  MultiplySmallFrom<2>(0, a, right, c, update);
}

template <class T>
Panels<T> Pack(const Matrix<T>& matrix, T* buffer) {
  if (matrix.rows > 0)
    (matrix.col_stride == 1 ? PackRowMajor<T> : PackColumnMajor<T>)(matrix, buffer);
  return {buffer, matrix.rows, matrix.cols, kPanelWidth<T>, matrix.rows * kPanelWidth<T>};
}

template <class T>
void Multiply(const Matrix<T>& a, const Panels<T>& b, const Matrix<T>& c, Update<T> update,
              const Lookahead& lookahead) {
  MultiplyInTiles(a, b, c, update, lookahead);
}

template <class T>
GemmScratch<T>::GemmScratch(Arena& arena, Index largest_size) {
  const Index depth = std::min(largest_size, kDepthBlock);
  left = arena.Take<T>(depth * kLeftCopyRows);
  right = arena.Take<T>(PackedSize<T>(depth, std::min(largest_size, kColBlock<T>)));
}

template <class T>
void Gemm(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, Update<T> update,
          const GemmScratch<T>& scratch, Lookahead lookahead) {
  if (c.rows == 0 || c.cols == 0) return;
  if (c.col_stride != 1) {
    return Gemm(b.Transposed(), a.Transposed(), c.Transposed(), update, scratch, lookahead);
  }
  if (a.cols == 0) return update.add ? void() : Fill(c, T{0});
  if (c.cols == 1 && a.col_stride == 1 && b.row_stride == 1) return DotRows(a, b.data, c, update);
  if (std::max({c.rows, c.cols, a.cols}) <= kLargestSmall<T>) return MultiplySmall(a, b, c, update);
  constexpr Index kFarApartBytes = 1024;
  const bool copy_left = a.col_stride * static_cast<Index>(sizeof(T)) >= kFarApartBytes;
  for (Index col = 0; col < c.cols; col += kColBlock<T>) {
    const Matrix<T> target = c.Cols(col, std::min(kColBlock<T>, c.cols - col));
    for (Index k = 0; k < a.cols; k += kDepthBlock) {
      const Matrix<T> left = a.Cols(k, std::min(kDepthBlock, a.cols - k));
      const Panels<T> right =
          PackUnlessSmall(b.Block(k, col, left.cols, target.cols), scratch.right);
      const Update<T> partial{update.add || k > 0, update.factor};
      if (copy_left && left.row_stride == 1) {
        MultiplyColumnMajor(left, right, target, partial, scratch.left);
      } else {
        Multiply(left, right, target, partial, std::exchange(lookahead, {}));
      }
    }
  }
}

template <class T>
void ParallelGemm(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, Update<T> update,
                  const std::vector<GemmScratch<T>>& scratch) {
  if (c.col_stride != 1) {
    return ParallelGemm(b.Transposed(), a.Transposed(), c.Transposed(), update, scratch);
  }
  const Index panels = CeilDiv(c.cols, kPanelWidth<T>), strips = CeilDiv(c.rows, kTileRows);
  const int threads = ThreadsFor(static_cast<int>(scratch.size()),
                                 1.0 * c.rows * c.cols * a.cols / kLanes<T>, panels * strips);
  // A grid of threads whose blocks are as square as possible. Threads in one column of the grid
  // pack the same part of `b`, which is why a row counts less than a column.
  int grid_cols = 1;
  const auto traffic = [&](int cols) { return c.rows / (threads / cols) + 2 * c.cols / cols; };
  for (int cols = 2; cols <= std::min<Index>(threads, panels); ++cols) {
    if (threads % cols == 0 && traffic(cols) <= traffic(grid_cols)) grid_cols = cols;
  }
  Parallel(threads, [&](int thread) {
    const Range rows = Share(c.rows, thread / grid_cols, threads / grid_cols, kTileRows);
    const Range cols = Share(c.cols, thread % grid_cols, grid_cols, kPanelWidth<T>);
    Gemm(a.Rows(rows.begin, rows.size()), b.Cols(cols.begin, cols.size()),
         c.Block(rows.begin, cols.begin, rows.size(), cols.size()), update, scratch[thread]);
  });
}

#define MXOP_INSTANTIATE_GEMM(T)                                                                \
  template struct GemmScratch<T>;                                                               \
  template Panels<T> Pack(const Matrix<T>&, T*);                                                \
  template void Multiply(const Matrix<T>&, const Panels<T>&, const Matrix<T>&, Update<T>,       \
                         const Lookahead&);                                                     \
  template void MultiplySmall(const Matrix<T>&, const Matrix<T>&, const Matrix<T>&, Update<T>); \
  template void Gemm(const Matrix<T>&, const Matrix<T>&, const Matrix<T>&, Update<T>,           \
                     const GemmScratch<T>&, Lookahead);                                         \
  template void ParallelGemm(const Matrix<T>&, const Matrix<T>&, const Matrix<T>&, Update<T>,   \
                             const std::vector<GemmScratch<T>>&);
MXOP_INSTANTIATE_GEMM(float)
MXOP_INSTANTIATE_GEMM(double)

}  // namespace mxop::MXOP_TARGET
