// The instructions multiply unsigned bytes with signed ones. So the centres get an offset, and a
// row's sums start from minus its product with that offset. Sums wrap around: only the result has
// to fit.
#include "kernel/cpu/screen.h"

#include "kernel/cpu/tiles.h"

namespace mxop::MXOP_TARGET {
namespace {

using Words = Vec<std::uint32_t>;
constexpr int kWordLanes = kLanes<std::uint32_t>;
constexpr std::uint32_t kEachByte = 0x01010101;

// Byte `place` of each word: unsigned of `centres`, times signed of `rows`.
MXOP_INLINE Words ByteProducts(Words centres, Words rows, int place) {
  const auto row = reinterpret_cast<Mask<float>>(rows << (24 - 8 * place)) >> 24;
  return (centres >> 8 * place & 255) * reinterpret_cast<Words>(row);
}

// VNNI adds a word's four products to a sum of 32 bits.
struct WordSums {
  using Sums = Words;
  static constexpr int kLargest = 127;

  MXOP_INLINE static void Add(Sums& sums, Words centres, Words rows) {
#ifdef MXOP_NATIVE_512
    // Not the intrinsic, whose flag would let the compiler use VNNI in all AVX-512 kernels.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(centres), "v"(rows));
#else
    for (int place = 0; place < 4; ++place) sums += ByteProducts(centres, rows, place);
#endif
  }

  MXOP_INLINE static Mask<float> Total(Sums sums) { return reinterpret_cast<Mask<float>>(sums); }
};

// Without it, each half of a word has a sum of 16 bits.
struct HalfWordSums {
  using Sums = Vec<std::uint16_t>;
  // A half's two products saturate beyond 2^15, and 2 (90 + 90) 90 is just below.
  static constexpr int kLargest = 90;

  // If the halves of both rows are no longer than 181, their product fits: 181^2 < 2^15. Rounding
  // moves each of a half's elements by up to 1/2.
  static float LongestHalf(Index depth) { return 180.9f - std::sqrt(2.0f * depth) / 2; }

  MXOP_INLINE static void Add(Sums& sums, Words centres, Words rows) {
#if defined(MXOP_NATIVE_512) || defined(MXOP_NATIVE_256)
    // As one statement, which keeps the compiler from spilling the sums to make room for products.
    Sums products;
    asm("vpmaddubsw %3, %2, %1\n vpaddw %1, %0, %0"
        : "+v"(sums), "=&v"(products)
        : "v"(centres), "v"(rows));
#else
    const auto half = [&](int first) {
      return ByteProducts(centres, rows, first) + ByteProducts(centres, rows, first + 1);
    };
    sums += reinterpret_cast<Sums>((half(0) & 0xffff) | half(2) << 16);
#endif
  }

  MXOP_INLINE static Mask<float> Total(Sums sums) {
    const auto words = reinterpret_cast<Words>(sums);
    return (reinterpret_cast<Mask<float>>(words << 16) >> 16) +
           (reinterpret_cast<Mask<float>>(words) >> 16);
  }
};

template <class Body>
void WithSums(bool has_vnni, const Body& body) {
  if constexpr (MXOP_TARGET_ISA == Isa::kAvx512) {
    if (has_vnni) return body(WordSums{});
  }
  body(HalfWordSums{});
}

// Calls body(word, parts) for each vector of a row's words, with the elements of their four bytes.
template <class Body>
MXOP_INLINE void ForEachWords(const float* row, Index dim, const Body& body) {
  const auto visit = [&](Index first, Index count) MXOP_INLINE_LAMBDA {
    Vec<float> parts[4];
    MXOP_UNROLL
    for (int place = 0; place < 4; ++place) {
      const Index skipped = std::min<Index>(place * kWordLanes, count);
      parts[place] = Load(row + first + skipped, count - skipped);
    }
    body(first / 4, parts);
  };
  Index first = 0;
  for (; first + 4 * kWordLanes <= dim; first += 4 * kWordLanes) visit(first, 4 * kWordLanes);
  if (first < dim) visit(first, dim - first);
}

// The largest factor with which a direction's bytes and sums stay in range.
template <class Arithmetic>
MXOP_INLINE float LevelsOf(const float* row, float inverse_length, Index dim, Index depth) {
  Vec<float> largest[4] = {}, squares[4] = {};
  ForEachWords(row, dim, [&](Index, const Vec<float>(&parts)[4]) MXOP_INLINE_LAMBDA {
    MXOP_UNROLL
    for (int place = 0; place < 4; ++place) {
      largest[place] = Max(Abs(parts[place]), largest[place]);
      const Vec<float> element = parts[place] * inverse_length;
      squares[place] += element * element;
    }
  });
  constexpr float kBelowAnyDirection = 0x1p-10;  // For a row of zeros.
  const float top = Largest(Max(Max(largest[0], largest[1]), Max(largest[2], largest[3])));
  const float levels = Arithmetic::kLargest / Max(top * inverse_length, kBelowAnyDirection);
  if constexpr (std::is_same_v<Arithmetic, WordSums>) return levels;
  const float half = std::sqrt(Max(Sum(squares[0] + squares[1]), Sum(squares[2] + squares[3])));
  return std::min(levels, HalfWordSums::LongestHalf(depth) / half);
}

// Writes the bytes plus `offset` to `words`, and notes their unit and error as row `i`'s.
template <class Arithmetic>
MXOP_INLINE void RoundRow(const float* row, float inverse_length, Index dim, int offset,
                          std::uint32_t* words, const ByteRows& rows, Index i) {
  const float levels = LevelsOf<Arithmetic>(row, inverse_length, dim, rows.depth);
  // Adding this rounds to an integer, and leaves it in the lowest byte.
  const float rounder = 0x1.8p23f + offset, factor = levels * inverse_length;
  const Words upper_bits = reinterpret_cast<Words>(Splat(0x1.8p23f)) * kEachByte;
  Vec<float> squares[4] = {}, along[4] = {};
  ForEachWords(row, dim, [&](Index word, const Vec<float>(&parts)[4]) MXOP_INLINE_LAMBDA {
    Words bytes = -upper_bits;
    MXOP_UNROLL
    for (int place = 0; place < 4; ++place) {
      const Vec<float> scaled = parts[place] * factor, shifted = scaled + rounder;
      const Vec<float> lost = scaled - (shifted - rounder);
      squares[place] += lost * lost;
      along[place] += lost * scaled;
      bytes += reinterpret_cast<Words>(shifted) << 8 * place;
    }
    Store(words + word, bytes);
  });
  // A float32 product of two directions, and each of the lengths here, errs by less than this.
  const float room = (dim + 8) * std::numeric_limits<float>::epsilon();
  const auto relative = [&](const Vec<float>(&sums)[4]) {
    return Sum((sums[0] + sums[1]) + (sums[2] + sums[3])) / (levels * levels);
  };
  // Elements of equal size, as in binary codes, all round the same way, which would scale every
  // cosine. The unit makes up for that share of the direction, so the error lies across it.
  const float shrunk = relative(along), kept = 1 - shrunk;
  rows.units[i] = 1 / (levels * kept);
  rows.errors[i] = std::sqrt(relative(squares) * (1 + 4 * room) - shrunk * shrunk) / kept + room;
}

struct Tile {
  const ByteRows &centres, &batch;
  const std::uint32_t* starts;
  const Matrix<float>& cosines;
  Index first_centre, first_row;
  Prefetcher::Portion lookahead;
};

// Inlined into its caller, this would compete with it for registers.
template <class Arithmetic, int kVectors>
__attribute__((noinline)) void MultiplyTile(const Tile& tile) {
  using Sums = typename Arithmetic::Sums;
  const Index depth = tile.centres.depth, first_row = tile.first_row;
  Sums sums[kTileRows][kVectors];
  MXOP_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const auto start = reinterpret_cast<Sums>(Load(tile.starts + first_row + v * kWordLanes));
    MXOP_UNROLL
    for (int i = 0; i < kTileRows; ++i) sums[i][v] = start;
  }
  const std::uint32_t* centres = tile.centres.words + tile.first_centre * depth;
  const std::uint32_t* rows = tile.batch.words + first_row * depth;
  const char* ahead = tile.lookahead.begin;
  const Index advance = tile.lookahead.bytes_per_step;
  // Without a lookahead, a prefetch of null would walk the page table.
  if (advance == 0) ahead = reinterpret_cast<const char*>(centres);
#pragma GCC unroll 2
  for (Index k = 0; k < depth; ++k, ahead += advance) {
    __builtin_prefetch(ahead, 0, 2);
    Words right[kVectors];
    MXOP_UNROLL
    for (int v = 0; v < kVectors; ++v) right[v] = Load(rows + (v * depth + k) * kWordLanes);
    MXOP_UNROLL
    for (int i = 0; i < kTileRows; ++i) {
      const Words left = Splat(centres[i * depth + k]);
      MXOP_UNROLL
      for (int v = 0; v < kVectors; ++v) Arithmetic::Add(sums[i][v], left, right[v]);
    }
  }
  const Matrix<float> cosines = tile.cosines;
  MXOP_UNROLL
  for (int i = 0; i < kTileRows; ++i) {
    const Index centre = tile.first_centre + i;
    if (centre >= cosines.rows) break;
    MXOP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Index n = first_row + v * kWordLanes;
      const Vec<float> units = Load(tile.batch.units + n) * tile.centres.units[centre];
      Store(&cosines(centre, n), Convert<float>(Arithmetic::Total(sums[i][v])) * units);
    }
  }
}

}  // namespace

ByteRows::ByteRows(Arena& arena, Index rows, Index dim)
    : depth(RoundUp(dim, 4 * kWordLanes) / 4),
      words(arena.Take<std::uint32_t>(rows * depth)),
      units(arena.Take<float>(rows)),
      errors(arena.Take<float>(rows)) {}

ScreenedBatch::ScreenedBatch(Arena& arena, Isa isa, Index rows, Index dim)
    : has_vnni_(isa >= Isa::kAvx512Vnni),
      rows_(arena, rows, dim),
      starts_(arena.Take<std::uint32_t>(rows)),
      one_row_(arena.Take<std::uint32_t>(rows_.depth)) {}

void ScreenedBatch::Round(const Matrix<float>& directions) const {
  WithSums(has_vnni_, [&](auto arithmetic) {
    using Arithmetic = decltype(arithmetic);
    for (Index first = 0; first < directions.rows; first += kWordLanes) {
      std::uint32_t* words = rows_.words + first * rows_.depth;
      for (Index lane = 0, n = first; lane < kWordLanes; ++lane, ++n) {
        RoundRow<Arithmetic>(directions.Row(n), 1, directions.cols, 128, one_row_, rows_, n);
        for (Index k = 0; k < rows_.depth; ++k) {
          words[k * kWordLanes + lane] = one_row_[k] ^ 128 * kEachByte;  // Signed.
        }
      }
      typename Arithmetic::Sums sums{};
      for (Index k = 0; k < rows_.depth; ++k) {
        Arithmetic::Add(sums, Splat(Arithmetic::kLargest * kEachByte),
                        Load(words + k * kWordLanes));
      }
      Store(starts_ + first, reinterpret_cast<Words>(-sums));
    }
  });
}

// The last tile of a block reads the spare rows, and drops their sums.
Screen::Screen(Arena& arena, const ScreenedBatch& batch, Index centres, Index dim)
    : batch_(batch), centres_(arena, RoundUp(centres, kTileRows), dim) {}

void Screen::Round(const Matrix<float>& weight, const float* inverse_lengths) const {
  WithSums(batch_.has_vnni_, [&](auto arithmetic) {
    using Arithmetic = decltype(arithmetic);
    for (Index i = 0; i < weight.rows; ++i) {
      RoundRow<Arithmetic>(weight.Row(i), inverse_lengths[i], weight.cols, Arithmetic::kLargest,
                           centres_.words + i * centres_.depth, centres_, i);
    }
  });
}

void Screen::Multiply(const Matrix<float>& cosines, const Lookahead& lookahead) const {
  constexpr Index kWidth = kPanelWidth<float>;
  const Index tiles = CeilDiv(cosines.rows, kTileRows) * CeilDiv(cosines.cols, kWidth);
  Prefetcher prefetcher(lookahead, tiles * centres_.depth);
  WithSums(batch_.has_vnni_, [&](auto arithmetic) {
    for (Index n = 0; n < cosines.cols; n += kWidth) {
      WithConstant<kTileVectors>((cosines.cols - n) / kWordLanes, [&](auto vectors) {
        for (Index i = 0; i < cosines.rows; i += kTileRows) {
          MultiplyTile<decltype(arithmetic), decltype(vectors)::value>(
              {centres_, batch_.rows_, batch_.starts_, cosines, i, n,
               prefetcher.Take(centres_.depth)});
        }
      });
    }
  });
}

}  // namespace mxop::MXOP_TARGET
