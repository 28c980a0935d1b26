#include "kernel/cpu/gemm.h"

#include <algorithm>

#include "kernel/cpu/copy.h"
#include "kernel/cpu/rows.h"
#include "kernel/cpu/small_products.h"
#include "kernel/cpu/thin_products.h"
#include "kernel/cpu/threads.h"
#include "kernel/cpu/tiles.h"
#include "kernel/switch_sizes.h"

namespace mxop::MXOP_TARGET {
namespace {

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

template <class T>
void MultiplyInBlocks(const Product<T>& product, Lookahead lookahead) {
  const auto& [a, b, c, update, scratch] = product;
  if (a.cols == 0) return update.add ? void() : Fill(c, T{0});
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
          PackUnlessSmall(b.Block(k, col, left.cols, target.cols), scratch->right);
      const Update<T> partial{update.add || k > 0, update.factor, update.term_by_term};
      if (copy_left && left.row_stride == 1) {
        MultiplyColumnMajor(left, right, target, partial, scratch->left);
      } else {
        Multiply(left, right, target, partial, std::exchange(lookahead, {}));
      }
    }
  }
}

// Each kernel gets a loop of its own, and so all registers.
template <auto kKernel, class T>
__attribute__((noinline)) void Repeated(const Product<T>& first, const Repeat repeat) {
  Product<T> p = first;
  for (Index left = repeat.count; left > 0; --left) {
    kKernel(p);
    p.a.data += repeat.a_stride, p.b.data += repeat.b_stride, p.c.data += repeat.c_stride;
  }
}

// Returns false, and does nothing, if no kernel suits the shape better than blocks of tiles.
//
// Each route notes how many times as fast it is as the one that would otherwise take over: for
// (rows, depth, columns) in float32, on one thread of a Zen 4, with AVX-512 and with AVX2.
template <class T>
bool MultiplySpecialShape(const Product<T>& p, const Repeat& repeat) {
  const Index rows = p.c.rows, cols = p.c.cols, depth = p.a.cols;
  const bool a_in_rows = p.a.col_stride == 1, a_in_cols = p.a.row_stride == 1;
  const bool b_in_rows = p.b.col_stride == 1, b_in_cols = p.b.row_stride == 1;
  const bool deep = depth >= kShallowestDot * kLanes<T>;
  const bool few_rows = rows <= kMostThinRows, few_cols = cols < kLanes<T>;
  constexpr int kDeepest = std::min<int>(kDeepestInRegisters, kLanes<T>);
  if (std::max(depth, cols) <= kLargestTiny) {  // (4, 4, 4): 2.2, 2.2.
    WithConstant<kLargestTiny>(depth, [&](auto k) {
      WithConstant<kLargestTiny>(cols, [&](auto n) {
        Repeated<MultiplyTiny<decltype(k)::value, decltype(n)::value, T>>(p, repeat);
      });
    });
  } else if (depth <= kDeepest && cols <= kLanes<T>) {  // (6, 6, 6): 1.5, 1.7.
    WithConstant<kDeepest>(
        depth, [&](auto k) { Repeated<MultiplyInRegisters<decltype(k)::value, T>>(p, repeat); });
  } else if (depth <= kDeepestShallow && b_in_rows) {  // (9808, 2, 95): 1.8, 1.9.
    WithConstant<kDeepestShallow>(
        depth, [&](auto k) { Repeated<MultiplyShallow<decltype(k)::value, T>>(p, repeat); });
  } else if (deep && few_cols && a_in_rows && (rows >= cols || (b_in_cols && !few_rows))) {
    // (2048, 512, 1): 5.7, 3.7.
    Repeated<MultiplyByDots<T>>(p, repeat);
  } else if (deep && few_rows && b_in_cols) {  // (1, 512, 2048): 2.6, 2.9.
    Repeated<MultiplyByDots<T>>(p.Transposed(), repeat.Transposed());
  } else if (deep && few_cols && a_in_cols && rows >= 2 * cols) {  // (512, 2048, 3): 5.2, 2.9.
    Repeated<MultiplyFewColumns<T>>(p, repeat);
  } else if (std::max(depth, cols) <= kLargestSmallInVectors * kLanes<T>) {
    // (16, 16, 16): 1.5, 1.4.
    WithConstant<kLargestSmallInVectors>(CeilDiv(cols, kLanes<T>), [&](auto vectors) {
      Repeated<MultiplySmall<decltype(vectors)::value, T>>(p, repeat);
    });
  } else if (few_rows && b_in_rows) {  // (1, 2048, 512): 2.2, 2.5.
    Repeated<MultiplyFewRows<T>>(p, repeat);
  } else {
    return false;
  }
  return true;
}

template <class T>
void MultiplyAnyShape(Product<T> p, Repeat repeat, const Lookahead& lookahead) {
  p.a = WithUnitStrides(p.a), p.b = WithUnitStrides(p.b), p.c = WithUnitStrides(p.c);
  const bool is_long_column = p.c.cols == 1 && p.c.row_stride == 1 && p.c.rows > kLargestTiny;
  if (p.c.col_stride != 1 || (is_long_column && p.a.row_stride == 1)) {
    p = p.Transposed(), repeat = repeat.Transposed();
  }
  if (p.a.cols > 0 && !p.update.term_by_term && MultiplySpecialShape(p, repeat)) return;
  for (Index i = 0; i < repeat.count; ++i) {
    MultiplyInBlocks<T>({p.a.Shifted(i * repeat.a_stride), p.b.Shifted(i * repeat.b_stride),
                         p.c.Shifted(i * repeat.c_stride), p.update, p.scratch},
                        lookahead);
  }
}

}  // namespace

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
    return MultiplyAnyShape<T>({a, b, c, update, &scratch}, repeat, lookahead);
  }
  // As many runs as each has blocks, so that the rounding error grows only with the depth's root.
  const Index run =
      std::max(kLongestRun, RoundUp(std::sqrt(1.0 * a.cols * kDepthBlock), kDepthBlock));
  const Matrix<T> sum = RowMajor(scratch.sum_of_run, c.rows, c.cols);
  for (Index k = 0; k < a.cols; k += run) {
    const Index depth = std::min(run, a.cols - k);
    MultiplyAnyShape<T>({a.Cols(k, depth),
                         b.Rows(k, depth),
                         k == 0 ? c : sum,
                         {k == 0 && update.add, update.factor},
                         &scratch},
                        {}, {});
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
  template void Multiply(const Matrix<T>&, const Panels<T>&, const Matrix<T>&, Update<T>,     \
                         const Lookahead&);                                                   \
  template void Gemm(const Matrix<T>&, const Matrix<T>&, const Matrix<T>&, Update<T>,         \
                     const GemmScratch<T>&, Repeat, const Lookahead&);                        \
  template void ParallelGemm(const Matrix<T>&, const Matrix<T>&, const Matrix<T>&, Update<T>, \
                             const std::vector<GemmScratch<T>>&);
MXOP_INSTANTIATE_GEMM(float)
MXOP_INSTANTIATE_GEMM(double)

}  // namespace mxop::MXOP_TARGET
