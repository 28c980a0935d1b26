// Matrix multiplication.
//
// The inner kernel keeps a tile of the product in registers. For each step along the shared axis it
// loads a row of the right operand as vectors and broadcasts single elements of the left one. So
// the left operand may have any strides and is read where it lies, while the right one is copied
// into "panels" as wide as a tile. Small and thin products have kernels of their own.
#pragma once

#include <array>
#include <vector>

#include "kernel/cpu/simd.h"
#include "kernel/matrix.h"
#include "kernel/workspace.h"

namespace mxop::MXOP_TARGET {

// With 16 registers: 12 sums, 2 for the right operand, 2 for broadcasts. With 32: 24, 4 and 4.
inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = MXOP_VECTOR_BYTES == 64 ? 4 : 2;
template <class T>
inline constexpr Index kPanelWidth = kTileVectors * kLanes<T>;

// A right operand of `depth` x `cols`.
template <class T>
struct Panels {
  const T* data;
  Index depth, cols;
  Index row_stride, panel_stride;
  bool padded = true;  // Whether a row's last vector may be read whole.
};

template <class T>
Index PackedSize(Index depth, Index cols) {
  return depth * RoundUp(cols, kPanelWidth<T>);
}

// Copies a row-major or column-major matrix into `buffer`, which holds PackedSize elements.
template <class T>
Panels<T> Pack(const Matrix<T>& matrix, T* buffer);

struct Span {
  const void* begin = nullptr;
  Index bytes = 0;
};

// Memory that the caller will need next. The kernel fetches it bit by bit while it computes.
using Lookahead = std::array<Span, 3>;

// `matrix` must be contiguous.
template <class T>
Span MemoryOf(const Matrix<T>& matrix) {
  return {matrix.data, matrix.rows * matrix.cols * static_cast<Index>(sizeof(T))};
}

// Updates the row-major `c` with a * b, on one thread.
template <class T>
void Multiply(const Matrix<T>& a, const Panels<T>& b, const Matrix<T>& c, Update<T> update = {},
              const Lookahead& lookahead = {});

// One thread's buffers for Gemm.
template <class T>
struct GemmScratch {
  // For products none of whose sizes exceeds `largest_size`.
  GemmScratch(Arena& arena, Index largest_size);
  T* left;
  T* right;
  T *sum_of_share, *sum_of_run;  // Of a deep product: this thread's part, and a part of that.
};

// Updates `c` with a * b on one thread, in blocks that fit the caches. Each of the three may be
// row-major or column-major.
template <class T>
void Gemm(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, Update<T> update,
          const GemmScratch<T>& scratch, Repeat repeat = {}, const Lookahead& lookahead = {});

// The same on up to one thread for each scratch.
template <class T>
void ParallelGemm(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, Update<T> update,
                  const std::vector<GemmScratch<T>>& scratch);

template <class T>
std::vector<GemmScratch<T>> TakeGemmScratch(Arena& arena, int threads, Index largest_size) {
  return ForEachThread(arena, threads, [&](Arena& a) { return GemmScratch<T>(a, largest_size); });
}

}  // namespace mxop::MXOP_TARGET
