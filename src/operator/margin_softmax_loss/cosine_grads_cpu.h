// The gradients g of the other classes' cosines on the CPU, a vector of pairs at a time.
#pragma once

#include "kernel/cpu/exp.h"
#include "operator/margin_softmax_loss/class_blocks_cpu.h"

namespace mxop::MXOP_TARGET {

template <class T, bool kHasRule, bool kDraws>
class CosineGrads {
 public:
  struct Lanes {
    Vec<T> cosine, grad;  // Both finite where a pair does not count.
  };

  // `smooths` is false if the caller adds label smoothing's term itself.
  CosineGrads(const MarginSoftmaxOptions& options, const RowFactors<T>& rows, bool smooths = true)
      : rows_(rows),
        rules_(options, rows.hard_above, rows.hard_shift),
        scale_(options.scale),
        smoothing_(smooths ? 1 : 0),
        smoothing_floor_(options.smoothing_floor()) {}

  // `of_rows` is AdjacentRows, or a PairVector. With `weights`, the softmax's terms are drawn
  // already, and count that many times.
  template <class OfRows>
  MXOP_INLINE Lanes operator()(Vec<T> cosine, Keys<T> centre_keys, const OfRows& of_rows,
                               const Vec<T>* weights = nullptr) const {
    const Vec<T> factor = of_rows(rows_.others), uniform = of_rows(rows_.uniform);
    // An ignored row may hold anything, NaN included.
    cosine = Abs(factor) + Abs(uniform) == 0 ? Splat(kHidden<T>) : cosine;
    const NegativeRule<Vec<T>> rule = rules_.Of(of_rows);
    const Vec<T> value = kHasRule ? rule.Value(cosine) : cosine;
    Vec<T> term = Exp((value - of_rows(rows_.top_cosine)) * scale_), smoothing = Splat(T{1});
    if constexpr (kDraws) {
      const Vec<T> u = UniformNumbers<T>(of_rows(rows_.key), centre_keys);
      term = weights ? term * *weights : Drawn(term, of_rows(rows_.floor), u);
      smoothing = Drawn(Splat(smoothing_), Splat(smoothing_floor_), u);
    }
    Vec<T> grad = factor * term + uniform * smoothing;
    if constexpr (kHasRule) grad *= rule.Slope(cosine);
    return {cosine, cosine == kHidden<T> ? Vec<T>{} : grad};
  }

 private:
  RowFactors<T> rows_;
  RowRules<T> rules_;
  T scale_, smoothing_, smoothing_floor_;
};

}  // namespace mxop::MXOP_TARGET
