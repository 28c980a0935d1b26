// The GEMM's inner kernel, which gemm.h describes. Its operands are of the product's type, or pairs
// of bfloat16 for a product in float32.
#pragma once

#include <algorithm>

#include "kernel/cpu/gemm.h"
#include "kernel/cpu/rows.h"
#include "kernel/cpu/threads.h"

namespace mxop::MXOP_TARGET {

// The part of the right operand that is in use stays in L2: half of the smallest common one.
inline constexpr Index kRightBlockBytes = 128 << 10;

// A strip of the left operand, kTileRows x kDepthBlock, stays in L1 beside one streaming panel.
constexpr Index kDepthBlock = 256;

// What each of Gemm's kernels is given. The result is row-major.
template <class T>
struct Product {
  Matrix<T> a, b, c;
  Update<T> update;
  const GemmScratch<T>* scratch;

  Product Transposed() const {
    return {b.Transposed(), a.Transposed(), c.Transposed(), update, scratch};
  }
};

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

// Calls body(std::integral_constant<int, value>) for a value from 1 on, but at most kLargest.
template <int kLargest, class Body>
MXOP_INLINE void WithConstant(Index value, const Body& body) {
  if constexpr (kLargest > 1) {
    if (value < kLargest) return WithConstant<kLargest - 1>(value, body);
  }
  body(std::integral_constant<int, kLargest>());
}

// Two bfloat16 values, the first in the lower half.
using Pair = std::uint32_t;

template <class V>
MXOP_INLINE void AddProduct(V& sum, V a, V b) {
  sum += a * b;
}

MXOP_INLINE void AddProduct(Vec<float>& sum, Vec<Pair> a, Vec<Pair> b) {
#ifdef __AVX512BF16__
  sum = _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
#else
  sum +=
      reinterpret_cast<Vec<float> >(a >> 16 << 16) * reinterpret_cast<Vec<float> >(b >> 16 << 16);
  sum += reinterpret_cast<Vec<float> >(a << 16) * reinterpret_cast<Vec<float> >(b << 16);
#endif
}

// Hands out a Lookahead in portions, so that it is used up evenly over `steps` steps. A burst of
// prefetches would fill the miss queue and stall the operands' own loads.
class Prefetcher {
 public:
  struct Portion {
    const char* begin;
    Index bytes_per_step;
  };

  Prefetcher(const Lookahead& lookahead, Index steps) : spans_(lookahead) {
    Index bytes = 0;
    for (const Span& span : spans_) bytes += span.bytes;
    if (bytes > 0) bytes_per_step_ = std::min<Index>(CeilDiv(bytes, steps), kCacheLine);
  }

  Portion Take(Index steps) {
    if (bytes_per_step_ == 0) return {};
    for (Span& span : spans_) {
      if (span.bytes < steps) continue;
      const Index stride =
          span.bytes >= bytes_per_step_ * steps ? bytes_per_step_ : span.bytes / steps;
      const Portion portion{static_cast<const char*>(span.begin), stride};
      span = {portion.begin + stride * steps, span.bytes - stride * steps};
      return portion;
    }
    return {};
  }

 private:
  static constexpr Index kCacheLine = 64;
  Lookahead spans_;
  Index bytes_per_step_ = 0;
};

// Tiles side by side in the product.
template <class In, class T>
struct Strip {
  const In* a;
  Index a_row_stride, a_col_stride;
  const In* b;
  Index b_row_stride, b_panel_stride, depth;
  bool b_is_padded;
  T* c;
  Index c_row_stride, cols;
  Update<T> update;
  Prefetcher::Portion lookahead;
};

// The sums start from zero, or from the target if the terms are to enter that one by one.
template <int kRows, int kVectors, class T>
MXOP_INLINE void StartTile(Vec<T> (&sums)[kRows][kVectors], const T* c, Index row_stride,
                           Index last_count, const Update<T>& update) {
  MXOP_UNROLL
  for (int row = 0; row < kRows; ++row, c += row_stride) {
    MXOP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Index count = v + 1 < kVectors ? kLanes<T> : last_count;
      sums[row][v] =
          update.term_by_term ? update.factor * Load(c + v * kLanes<T>, count) : Vec<T>{};
    }
  }
}

template <int kRows, int kVectors, class T>
MXOP_INLINE void StoreTile(const Vec<T> (&sums)[kRows][kVectors], T* c, Index row_stride,
                           Index last_count, bool add, T factor) {
  MXOP_UNROLL
  for (int row = 0; row < kRows; ++row, c += row_stride) {
    MXOP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      T* target = c + v * kLanes<T>;
      const Index count = v + 1 < kVectors ? kLanes<T> : last_count;
      Store(target, add ? Load(target, count) + factor * sums[row][v] : factor * sums[row][v],
            count);
    }
  }
}

// A ragged strip is one tile whose last vector may be partly filled. Any other is made of whole
// panels. Inlined into its caller, this would compete with it for registers.
template <int kRows, int kVectors, bool kRagged, class In, class T>
__attribute__((noinline)) void MultiplyTiles(const Strip<In, T>& strip) {
  const Index a_row_stride = strip.a_row_stride, a_col_stride = strip.a_col_stride;
  const Index b_row_stride = strip.b_row_stride;
  const Index last_count = kRagged ? strip.cols - (kVectors - 1) * kLanes<T> : kLanes<T>;
  [[maybe_unused]] const Index readable = strip.b_is_padded ? kLanes<T> : last_count;
  const char* ahead = strip.lookahead.begin;
  const In* panel = strip.b;
  for (Index col = 0; col < strip.cols; col += kPanelWidth<T>, panel += strip.b_panel_stride) {
    T* const c = strip.c + col;
    Vec<T> sums[kRows][kVectors];
    StartTile(sums, c, strip.c_row_stride, last_count, strip.update);
    const In* a = strip.a;
    const In* b = panel;
    const auto step = [&]() MXOP_INLINE_LAMBDA {
      Vec<In> right[kVectors];
      MXOP_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kRagged && std::is_same_v<In, T>) {
          right[v] = Load(b + v * kLanes<T>, v + 1 < kVectors ? kLanes<T> : readable);
        } else {
          right[v] = Load(b + v * kLanes<T>);
        }
      }
      MXOP_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Vec<In> left = Splat(a[row * a_row_stride]);
        MXOP_UNROLL
        for (int v = 0; v < kVectors; ++v) AddProduct(sums[row][v], left, right[v]);
      }
      a += a_col_stride;
      b += b_row_stride;
    };

    const T* const wanted = strip.update.term_by_term ? c + kPanelWidth<T> : c;
    MXOP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      MXOP_UNROLL
      for (int v = kVectors - 1; v >= 0; v -= 2) {
        __builtin_prefetch(wanted + row * strip.c_row_stride + v * kLanes<T>, 1);
      }
    }
    if (const Index advance = strip.lookahead.bytes_per_step; advance == 0) {
#pragma GCC unroll 2
      for (Index steps = strip.depth; steps > 0; --steps) step();
    } else {
#pragma GCC unroll 2
      for (Index steps = strip.depth; steps > 0; --steps, ahead += advance) {
        __builtin_prefetch(ahead, 0, 2);
        step();
      }
    }
    if (strip.update.add && !strip.update.term_by_term) {
      StoreTile(sums, c, strip.c_row_stride, last_count, true, strip.update.factor);
    } else {
      StoreTile(sums, c, strip.c_row_stride, last_count, false, strip.update.factor);
    }
  }
}

// Multiplies kRows rows of `a`, from `row` on, with the columns `cols` of `b`.
template <int kRows, class In, class T>
MXOP_INLINE void MultiplyStrip(const Matrix<In>& a, const Panels<In>& b, const Matrix<T>& c,
                               Index row, Range cols, Update<T> update, Prefetcher& prefetcher) {
  const auto strip = [&](Index first, Index count) {
    return Strip<In, T>{a.Row(row),
                        a.row_stride,
                        a.col_stride,
                        b.data + first / kPanelWidth<T> * b.panel_stride,
                        b.row_stride,
                        b.panel_stride,
                        b.depth,
                        b.padded,
                        c.Row(row) + first,
                        c.row_stride,
                        count,
                        update,
                        prefetcher.Take(CeilDiv(count, kPanelWidth<T>) * b.depth)};
  };
  const Index ragged = cols.size() % kPanelWidth<T>, whole = cols.size() - ragged;
  if (whole > 0) MultiplyTiles<kRows, kTileVectors, false>(strip(cols.begin, whole));
  if (ragged == 0) return;
  const Strip<In, T> last = strip(cols.begin + whole, ragged);
  WithConstant<kTileVectors>(CeilDiv(ragged, kLanes<T>), [&](auto vectors) MXOP_INLINE_LAMBDA {
    MultiplyTiles<kRows, decltype(vectors)::value, true>(last);
  });
}

template <class In, class T>
void MultiplyInTiles(const Matrix<In>& a, const Panels<In>& b, const Matrix<T>& c, Update<T> update,
                     const Lookahead& lookahead) {
  if (c.rows == 0 || c.cols == 0) return;
  if (b.depth == 0) return update.add ? void() : Fill(c, T{0});
  Prefetcher prefetcher(lookahead,
                        CeilDiv(c.rows, kTileRows) * CeilDiv(c.cols, kPanelWidth<T>) * b.depth);
  const Index column_bytes = b.depth * sizeof(T);
  const Index group = column_bytes * c.cols <= kRightBlockBytes
                          ? c.cols
                          : RoundUp(CeilDiv(kRightBlockBytes, column_bytes), kPanelWidth<T>);
  for (Index col = 0; col < c.cols; col += group) {
    const Range cols{col, std::min(c.cols, col + group)};
    for (Index row = 0; row < c.rows;) {
      const Index left = c.rows - row;
      // Two rows have too few sums to hide the latency of an FMA, so 7 and 8 begin with 4.
      if (left >= kTileRows && left != 7 && left != 8) {
        MultiplyStrip<kTileRows>(a, b, c, row, cols, update, prefetcher), row += kTileRows;
      } else if (left >= 4) {
        MultiplyStrip<4>(a, b, c, row, cols, update, prefetcher), row += 4;
      } else if (left == 3) {
        MultiplyStrip<3>(a, b, c, row, cols, update, prefetcher), row += 3;
      } else if (left == 2) {
        MultiplyStrip<2>(a, b, c, row, cols, update, prefetcher), row += 2;
      } else {
        MultiplyStrip<1>(a, b, c, row, cols, update, prefetcher), row += 1;
      }
    }
  }
}

}  // namespace mxop::MXOP_TARGET
