#include "kernel/cpu/gemm.h"

#include <algorithm>

#include "kernel/cpu/copy.h"
#include "kernel/cpu/dots.h"
#include "kernel/cpu/rows.h"
#include "kernel/cpu/small_products.h"
#include "kernel/cpu/threads.h"
#include "kernel/cpu/tiles.h"
#include "kernel/cpu/transpose.h"
#include "kernel/switch_sizes.h"

namespace mxop::MXOP_TARGET {
namespace {

// A strip of the left operand, kTileRows x kDepthBlock, stays in L1 beside one streaming panel.
constexpr Index kDepthBlock = 256;
// A deeper sum for a small result is cut into runs.
constexpr Index kLongestRun = 8 * kDepthBlock;
template <class T>
constexpr Index kColBlock = kRightBlockBytes / (kDepthBlock * sizeof(T));
// Rows of a column-major left operand that are copied at once: three cache lines of floats.
constexpr Index kLeftCopyRows = 8 * kTileRows;
// One such copy serves this many blocks of columns. That is 6% faster than one on a Zen 3.
constexpr Index kBlocksPerCopy = 4;
// Between the rows of the copy, to keep them in different cache sets.
constexpr Index kLeftCopyGap = 16;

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

// `b` must be row-major.
template <class T>
Panels<T> InPlace(const Matrix<T>& b) {
  return {b.data, b.rows, b.cols, b.row_stride, kPanelWidth<T>, false};
}

// A small row-major operand is as good as a packed one.
template <class T>
Panels<T> PackUnlessSmall(const Matrix<T>& b, T* buffer) {
  constexpr Index kHalfOfL1 = 16 << 10;
  const bool small = b.rows * b.row_stride * static_cast<Index>(sizeof(T)) <= kHalfOfL1;
  return b.col_stride == 1 && small ? InPlace(b) : Pack(b, buffer);
}

// The columns of a large column-major `a` lie in different pages and often in the same cache set.
// Copies them into rows first.
template <class T>
void MultiplyColumnMajor(const Matrix<T>& a, const Panels<T>& b, const Matrix<T>& c,
                         Update<T> update, T* buffer) {
  for (Index row = 0; row < a.rows; row += kLeftCopyRows) {
    const Index height = std::min(kLeftCopyRows, a.rows - row);
    const Matrix<T> copy{buffer, height, a.cols, a.cols + kLeftCopyGap, 1};
    CopyMatrix(a.Rows(row, height), copy);
    Multiply(copy, b, c.Rows(row, height), update);
  }
}

// So few rows use each element of the row-major `b` too seldom to pay for a copy. It is read in
// place, and only so many of its rows at once that the hardware fetches ahead in each.
template <class T>
void MultiplyFewRows(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, Update<T> update) {
  const Index depth = std::clamp<Index>(8192 / sizeof(T) / b.row_stride, 8, kDepthBlock);
  for (Index col = 0; col < c.cols; col += 4 * kColBlock<T>) {
    const Matrix<T> target = c.Cols(col, std::min(4 * kColBlock<T>, c.cols - col));
    for (Index k = 0; k < a.cols; k += depth) {
      const Matrix<T> left = a.Cols(k, std::min(depth, a.cols - k));
      Multiply(left, InPlace(b.Block(k, col, left.cols, target.cols)), target,
               {update.add || k > 0, update.factor});
    }
  }
}

// The same for a result that is narrower than a vector, and a column-major `a`, by way of the
// result's transpose.
template <class T>
void MultiplyFewColumns(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c,
                        Update<T> update, T* buffer) {
  for (Index row = 0; row < c.rows; row += kDepthBlock) {
    const Matrix<T> target = c.Rows(row, std::min(kDepthBlock, c.rows - row));
    const Matrix<T> transposed = RowMajor(buffer, c.cols, target.rows);
    MultiplyFewRows(b.Transposed(), a.Rows(row, target.rows).Transposed(), transposed, {});
    CopyMatrix(transposed.Transposed(), target, update);
  }
}

template <class T>
void MultiplyInBlocks(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, Update<T> update,
                      const GemmScratch<T>& scratch, Lookahead lookahead) {
  constexpr Index kFarApartBytes = 1024;
  const bool copy_left = a.col_stride * static_cast<Index>(sizeof(T)) >= kFarApartBytes;
  // A shallow product takes more columns at once, and so writes longer runs.
  const Index depth = CeilDiv(a.cols, CeilDiv(a.cols, kDepthBlock));
  const Index width = kDepthBlock / depth * kColBlock<T> * (copy_left ? kBlocksPerCopy : 1);
  for (Index col = 0; col < c.cols; col += width) {
    const Matrix<T> target = c.Cols(col, std::min(width, c.cols - col));
    for (Index k = 0; k < a.cols; k += depth) {
      const Matrix<T> left = a.Cols(k, std::min(depth, a.cols - k));
      const Panels<T> right =
          PackUnlessSmall(b.Block(k, col, left.cols, target.cols), scratch.right);
      const Update<T> partial{update.add || k > 0, update.factor, update.term_by_term};
      if (copy_left && left.row_stride == 1) {
        MultiplyColumnMajor(left, right, target, partial, scratch.left);
      } else {
        Multiply(left, right, target, partial, std::exchange(lookahead, {}));
      }
    }
  }
}

// Each kernel gets a loop of its own, and so all registers.
template <class T, class Kernel>
__attribute__((noinline)) void Repeated(Matrix<T> a, Matrix<T> b, Matrix<T> c, Repeat repeat,
                                        Kernel kernel) {
  for (Index left = repeat.count; left > 0; --left) {
    kernel(a, b, c);
    a.data += repeat.a_stride, b.data += repeat.b_stride, c.data += repeat.c_stride;
  }
}

template <class T>
void ChooseKernel(Matrix<T> a, Matrix<T> b, Matrix<T> c, Update<T> update,
                  const GemmScratch<T>& scratch, Repeat repeat, const Lookahead& lookahead) {
  a = WithUnitStrides(a), b = WithUnitStrides(b), c = WithUnitStrides(c);
  const bool is_long_column = c.cols == 1 && c.row_stride == 1 && c.rows > kLargestTiny;
  if (c.col_stride != 1 || (is_long_column && a.row_stride == 1)) {
    a = std::exchange(b, a.Transposed()).Transposed();
    c = c.Transposed();
    std::swap(repeat.a_stride, repeat.b_stride);
  }
  const auto each = [&](auto kernel) {
    Repeated(a, b, c, repeat,
             [=](auto x, auto y, auto z) MXOP_INLINE_LAMBDA { kernel(x, y, z, update); });
  };
  using M = const Matrix<T>&;
  using U = const Update<T>&;
  const auto in_blocks = [&](M x, M y, M z, U u) {
    MultiplyInBlocks(x, y, z, u, scratch, lookahead);
  };
  if (a.cols == 0) return update.add ? void() : each([](M, M, M z, U) { Fill(z, T{0}); });
  if (update.term_by_term) return each(in_blocks);

  if (std::max(b.rows, b.cols) <= kLargestTiny) {
    return WithConstant<kLargestTiny>(b.rows, [&](auto depth) {
      WithConstant<kLargestTiny>(b.cols, [&](auto cols) {
        each([](M x, M y, M z, U u) MXOP_INLINE_LAMBDA {
          MultiplyTiny<decltype(depth)::value, decltype(cols)::value>(x, y, z, u);
        });
      });
    });
  }
  constexpr int kMostInRegisters = std::min(8, kLanes<T>);
  if (b.rows <= kMostInRegisters && b.cols <= kLanes<T>) {
    return WithConstant<kMostInRegisters>(b.rows, [&](auto depth) {
      each([](M x, M y, M z, U u)
               MXOP_INLINE_LAMBDA { MultiplyInRegisters<decltype(depth)::value>(x, y, z, u); });
    });
  }
  const bool a_in_rows = a.col_stride == 1, b_in_rows = b.col_stride == 1,
             b_in_cols = b.row_stride == 1;
  if (b.rows <= kDeepestShallow && b_in_rows) {
    return WithConstant<kDeepestShallow>(b.rows, [&](auto depth) {
      each([](M x, M y, M z, U u)
               MXOP_INLINE_LAMBDA { MultiplyShallow<decltype(depth)::value>(x, y, z, u); });
    });
  }
  const bool deep = a.cols >= kShallowestDot * kLanes<T>;
  const bool few_rows = c.rows <= kMostThinRows, few_cols = c.cols < kLanes<T>;
  T* const buffer = scratch.right;
  if (deep && a_in_rows && few_cols && (b_in_cols || c.rows >= c.cols)) {
    return each([=](M x, M y, M z, U u) { MultiplyByDots(x, y, z, u, buffer); });
  }
  if (deep && b_in_cols && few_rows) {
    return each([=](M x, M y, M z, U u) {
      MultiplyByDots(y.Transposed(), x.Transposed(), z.Transposed(), u, buffer);
    });
  }
  if (deep && few_cols && a.row_stride == 1 && c.rows >= 2 * c.cols) {
    return each([=](M x, M y, M z, U u) { MultiplyFewColumns(x, y, z, u, buffer); });
  }
  if (std::max(b.rows, b.cols) <= kLargestSmall<T>) {
    return WithConstant<2>(CeilDiv(b.cols, kLanes<T>), [&](auto vectors) {
      each([=](M x, M y, M z, U u) MXOP_INLINE_LAMBDA {
        MultiplySmallFrom<decltype(vectors)::value>(0, x, PackUnlessSmall(y, buffer), z, u);
      });
    });
  }
  few_rows&& b_in_rows ? each(MultiplyFewRows<T>) : each(in_blocks);
}

}  // namespace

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
  left = arena.Take<T>((depth + kLeftCopyGap) * kLeftCopyRows);
  right = arena.Take<T>(
      std::min(PackedSize<T>(depth, largest_size), kBlocksPerCopy * kDepthBlock * kColBlock<T>));
  const Index largest_sum = std::min(largest_size * largest_size, kLargestSharedSum);
  sum_of_share = arena.Take<T>(largest_sum);
  sum_of_run = arena.Take<T>(largest_sum);
}

template <class T>
void Gemm(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, Update<T> update,
          const GemmScratch<T>& scratch, Repeat repeat, const Lookahead& lookahead) {
  if (c.rows == 0 || c.cols == 0) return;
  if (a.cols <= kLongestRun || c.rows * c.cols > kLargestSharedSum || repeat.count > 1 ||
      update.term_by_term) {
    return ChooseKernel(a, b, c, update, scratch, repeat, lookahead);
  }
  // As many runs as each has blocks, so that the rounding error grows only with the depth's root.
  const Index run =
      std::max(kLongestRun, RoundUp(std::sqrt(1.0 * a.cols * kDepthBlock), kDepthBlock));
  const Matrix<T> sum = RowMajor(scratch.sum_of_run, c.rows, c.cols);
  for (Index k = 0; k < a.cols; k += run) {
    const Index depth = std::min(run, a.cols - k);
    ChooseKernel(a.Cols(k, depth), b.Rows(k, depth), k == 0 ? c : sum,
                 {k == 0 && update.add, update.factor}, scratch, {}, {});
    if (k > 0) CopyMatrix(sum, c, Update<T>::Add());
  }
}

template <class T>
void ParallelGemm(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, Update<T> update,
                  const std::vector<GemmScratch<T>>& scratch) {
  if (WithUnitStrides(c).col_stride != 1) {
    return ParallelGemm(b.Transposed(), a.Transposed(), c.Transposed(), update, scratch);
  }
  // Moving an element costs as much as a few multiply-adds, which counts for thin matrices.
  const double operations = (c.rows + 3.0) * (c.cols + 3.0) * (a.cols + 3.0) / kLanes<T>;
  const int available = static_cast<int>(scratch.size());
  if (c.rows * c.cols <= kLargestSharedSum && a.cols >= 4 * std::max(c.rows, c.cols) &&
      !update.term_by_term) {
    const int threads = ThreadsFor(available, operations, a.cols);
    const auto sum_of = [&](int t) { return RowMajor(scratch[t].sum_of_share, c.rows, c.cols); };
    Parallel(threads, [&](int t) {
      const Range k = Share(a.cols, t, threads);
      Gemm(a.Cols(k.begin, k.size()), RowsOf(b, k), t == 0 ? c : sum_of(t),
           {t == 0 && update.add, update.factor}, scratch[t]);
    });
    for (int t = 1; t < threads; ++t) CopyMatrix(sum_of(t), c, Update<T>::Add());
    return;
  }
  const Index panels = CeilDiv(c.cols, kPanelWidth<T>), strips = CeilDiv(c.rows, kTileRows);
  const int threads = ThreadsFor(available, operations, panels * strips);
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

#define MXOP_INSTANTIATE_GEMM(T)                                                              \
  template struct GemmScratch<T>;                                                             \
  template Panels<T> Pack(const Matrix<T>&, T*);                                              \
  template void Multiply(const Matrix<T>&, const Panels<T>&, const Matrix<T>&, Update<T>,     \
                         const Lookahead&);                                                   \
  template void Gemm(const Matrix<T>&, const Matrix<T>&, const Matrix<T>&, Update<T>,         \
                     const GemmScratch<T>&, Repeat, const Lookahead&);                        \
  template void ParallelGemm(const Matrix<T>&, const Matrix<T>&, const Matrix<T>&, Update<T>, \
                             const std::vector<GemmScratch<T>>&);
MXOP_INSTANTIATE_GEMM(float)
MXOP_INSTANTIATE_GEMM(double)

}  // namespace mxop::MXOP_TARGET
