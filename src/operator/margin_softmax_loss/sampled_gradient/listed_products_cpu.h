// The backward pass's two products over the drawn pairs alone, on the CPU.
//
// It goes centre by centre, so the weight is read once and its gradient is written once. A pair
// adds its row's direction to the centre's gradient, and the centre to that direction's gradient.
#pragma once

#include "operator/margin_softmax_loss/cosine_grads_cpu.h"
#include "operator/margin_softmax_loss/sampled_gradient/sieve_cpu.h"

namespace mxop::MXOP_TARGET {

// What one centre keeps in registers, twice: its own elements, and those of its gradient.
inline constexpr int kStripVectors = 2 * kTileVectors;
template <class T>
inline constexpr Index kStripWidth = kStripVectors * kLanes<T>;

// What all threads share.
template <class T>
struct ListedRows {
  SievedRows<T> sieved;
  Sieve<T> sieve;  // With the final floors.
  RowFactors<T> factors;
  Matrix<T> directions;
  // Label smoothing of rank one is one more row after the batch, sum_n uniform_n u_n. Every centre
  // has g = 1 in it. That includes the rows' targets, so the caller takes those out again.
  std::optional<Index> smoothing_row;
};

// One thread's. For each span, it collects the terms of its blocks and then multiplies.
template <class T>
class ListedProducts {
 public:
  ListedProducts(Arena& arena, Index centres, Index candidates)
      : pairs_(PairRun<T>::Take(arena, candidates)),
        grads_(arena.Take<T>(candidates + kLanes<T>)),
        terms_(arena.Take<Term>(candidates + centres)),
        centres_(arena.Take<Centre>(centres)) {}

  // `weight` and `inverse_lengths` are those of the span, in which the block starts at `first`.
  // `weights` is null unless the candidates are drawn already.
  void Collect(const ListedRows<T>& rows, const PairRun<T>& candidates, const T* weights,
               Range block, Index first, const Matrix<T>& weight, const T* inverse_lengths) const {
    const PairRun<T> pairs = rows.sieved.options->has_negative_rule()
                                 ? Differentiate<true>(rows, candidates, weights, block)
                                 : Differentiate<false>(rows, candidates, weights, block);
    Term* next = first == 0 ? terms_ : centres_[first - 1].end;
    for (Index i = 0, pair = 0; i < block.size(); ++i) {
      const T inverse_length = inverse_lengths[first + i];
      Term* const begin = next;
      T radial = 0;
      const auto add = [&](Index n, T grad, T cosine) {
        if (grad == 0) return;
        *next++ = {static_cast<std::int32_t>(n), grad * inverse_length};
        radial += grad * cosine;
      };
      for (; pair < pairs.size && pairs.Centre(pair) == i; ++pair) {
        add(pairs.Row(pair), grads_[pair], pairs.cosines[pair]);
      }
      if (const std::optional<Index> n = rows.smoothing_row) {
        add(*n, 1,
            Dot(rows.directions.Row(*n), weight.Row(first + i), weight.cols) * inverse_length);
      }
      centres_[first + i] = {begin, next, inverse_length, radial * inverse_length};
    }
  }

  // Either gradient has no rows if it is not wanted.
  struct Operands {
    Matrix<T> weight, weight_grad, directions, direction_grads;
    bool adds, streams;  // How to write weight_grad.
  };

  void Multiply(const Operands operands, Index slice_width) const {
    const Index dim = operands.weight.cols;
    for (Index slice = 0; slice < dim; slice += slice_width) {
      const Index end = std::min(dim, slice + slice_width);
      const Index ahead = CeilDiv(kBytesAhead, (end - slice) * sizeof(T));
      for (Index i = 0; i < operands.weight.rows; ++i) {
        const Index fetched = std::min(i + ahead, operands.weight.rows - 1);
        Index col = slice;
        for (; col + kStripWidth<T> <= end; col += kStripWidth<T>) {
          MultiplyStrip<kStripVectors>(operands, i, fetched, col, kLanes<T>);
        }
        for (; col < end; col += kLanes<T>) MultiplyStrip<1>(operands, i, fetched, col, end - col);
      }
    }
  }

 private:
  struct Term {
    std::int32_t row;
    T grad;  // g / |w|.
  };
  struct Centre {
    Term *begin, *end;
    T inverse_length;
    T radial;  // sum_n g_n c_n / |w|.
  };
  // How far ahead the weight is fetched. From 2 to 8 KiB made no difference on an Ice Lake.
  static constexpr Index kBytesAhead = 4 << 10;

  // Returns the candidates that pass the sieve, and fills grads_ for them.
  template <bool kHasRule>
  PairRun<T> Differentiate(const ListedRows<T>& rows, const PairRun<T>& candidates,
                           const T* weights, Range block) const {
    const BlockKeys keys = KeysOfBlock(rows.sieved.keys, block);
    PairRun<T> passed = pairs_;
    if (!candidates.HasRowsBelow(rows.directions.rows)) return passed;  // Noise, as in PairList.
    if (weights) {
      passed = candidates;
    } else {
      rows.sieve.template SiftRun<kHasRule>(rows.sieved, candidates, keys, passed);
    }
    const CosineGrads<T, kHasRule, true> differentiate(*rows.sieved.options, rows.factors,
                                                       !rows.smoothing_row);
    for (Index first = 0; first < passed.size; first += kLanes<T>) {
      const PairVector<T> pairs(passed, first);
      const Vec<T> counts = weights ? Load(weights + first, passed.size - first) : Vec<T>{};
      Store(grads_ + first, differentiate(pairs.cosines(), pairs.OfCentres(keys), pairs,
                                          weights ? &counts : nullptr)
                                .grad);
    }
    return passed;
  }

  // `count` is the lanes of each vector.
  template <int kVectors>
  MXOP_INLINE void MultiplyStrip(const Operands& operands, Index i, Index fetched, Index col,
                                 Index count) const {
    const Centre centre = centres_[i];
    const bool for_weight = operands.weight_grad.rows > 0,
               for_data = operands.direction_grads.rows > 0;
    Vec<T> w[kVectors], sums[kVectors];
    MXOP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      __builtin_prefetch(operands.weight.Row(fetched) + col + v * kLanes<T>, 0, 2);
      w[v] = Load(operands.weight.Row(i) + col + v * kLanes<T>, count);
      // Two factors, since their product can leave T's range where the result does not.
      sums[v] = -centre.radial * (w[v] * centre.inverse_length);
    }
    for (const Term* term = centre.begin; term != centre.end; ++term) {
      const auto [n, grad] = *term;
      if (for_weight) {
        const T* direction = operands.directions.Row(n) + col;
        MXOP_UNROLL
        for (int v = 0; v < kVectors; ++v, direction += kLanes<T>)
          sums[v] += grad * Load(direction, count);
      }
      if (for_data) {
        T* target = operands.direction_grads.Row(n) + col;
        MXOP_UNROLL
        for (int v = 0; v < kVectors; ++v, target += kLanes<T>) {
          Store(target, Load(target, count) + grad * w[v], count);
        }
      }
    }
    if (!for_weight) return;
    T* target = operands.weight_grad.Row(i) + col;
    MXOP_UNROLL
    for (int v = 0; v < kVectors; ++v, target += kLanes<T>) {
      if (operands.streams) {
        Stream(target, sums[v]);
      } else {
        Store(target, operands.adds ? Load(target, count) + sums[v] : sums[v], count);
      }
    }
  }

  PairRun<T> pairs_;
  T* grads_;
  Term* terms_;
  Centre* centres_;
};

}  // namespace mxop::MXOP_TARGET
