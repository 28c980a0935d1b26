// What one thread of the CPU's forward pass has found among its centres so far, for each sample.
#pragma once

#include "kernel/cpu/exp.h"
#include "operator/margin_softmax_loss/class_blocks_cpu.h"

namespace mxop::MXOP_TARGET {

// The sums of kLanes<double> neighbouring rows.
using OthersOfRows = OtherClassesOf<Vec<double>>;

MXOP_INLINE OthersOfRows Merged(OthersOfRows sums, const OthersOfRows& more, double scale) {
  sums.Merge(more, scale, [](Vec<double> x) { return Exp(x); });
  return sums;
}

template <class T>
class Tally {
 public:
  // `batch` is whole vectors.
  Tally(Arena& arena, Index batch)
      : batch_(batch),
        others_(arena.Take<OthersOfRows>(batch / kLanes<double>)),
        best_cosine_(arena.Take<T>(batch)),
        best_centre_(arena.Take<Bits<T>>(batch)) {}

  void Reset() const {
    std::fill_n(others_, batch_ / kLanes<double>, OthersOfRows{});
    std::fill_n(best_cosine_, batch_, kBelowAllCosines);
    std::fill_n(best_centre_, batch_, -1);
  }

  void AddBest(const Matrix<T>& cosines, Index first_centre) const {
    for (Index n = 0; n < cosines.cols; n += kLanes<T>) {
      Vec<T> best = Load(best_cosine_ + n);
      Mask<T> best_centre = Load(best_centre_ + n);
      for (Index i = 0; i < cosines.rows; ++i) {
        const Vec<T> cosine = Load(cosines.Row(i) + n);
        const Mask<T> better = (cosine > best) | (cosine != cosine);
        best = better ? cosine : best;
        best_centre = better ? Splat<Bits<T>>(first_centre + i) : best_centre;
      }
      Store(best_cosine_ + n, best);
      Store(best_centre_ + n, best_centre);
    }
  }

  // A block's sums are short enough for T. They are relative to its own top and are merged in
  // double, so the number of threads changes the totals by too little to change a draw.
  template <bool kHasRule>
  void AddOthers(const Matrix<T> cosines, const RowRules<T> rules, double scale) const {
    const T narrow_scale = scale;
    for (Index n = 0; n < cosines.cols; n += kLanes<T>) {
      const auto value_at = [&](Index i) {
        return rules.template Values<kHasRule>(Load(cosines.Row(i) + n), AdjacentRows<T>{n});
      };
      // Two chains hide the latency of Max.
      Vec<T> top = Splat<T>(kBelowAllCosines), other_top = top, exp_sum{}, cosine_sum{};
      for (Index i = 0; i < cosines.rows; ++i)
        top = std::exchange(other_top, Max(value_at(i), top));
      top = Max(top, other_top);
      for (Index i = 0; i < cosines.rows; ++i) {
        const Vec<T> value = value_at(i);
        exp_sum += Exp((value - top) * narrow_scale);
        cosine_sum += value == kHidden<T> ? Vec<T>{} : value;
      }
      for (int first = 0; first < kLanes<T>; first += kLanes<double>) {
        OthersOfRows& total = others_[(n + first) / kLanes<double>];
        total = Merged(total,
                       {Widened(top, first), Widened(exp_sum, first), Widened(cosine_sum, first)},
                       scale);
      }
    }
  }

  const OthersOfRows* others() const { return others_; }

  OtherClasses OthersOfRow(Index n) const {
    const OthersOfRows& rows = others_[n / kLanes<double>];
    const int lane = n % kLanes<double>;
    return {rows.top_cosine[lane], rows.exp_sum[lane], rows.cosine_sum[lane]};
  }

  // Unlike the others' top, this includes the target. NaN once a cosine was NaN.
  const T* best_cosines() const { return best_cosine_; }
  Index BestCentre(Index n) const { return best_centre_[n]; }

 private:
  MXOP_INLINE static Vec<double> Widened(Vec<T> values, int first) {
    return Convert<double>(LoadShort<kLanes<double>>(reinterpret_cast<const T*>(&values) + first));
  }

  Index batch_;
  OthersOfRows* others_;
  T* best_cosine_;
  Bits<T>* best_centre_;
};

}  // namespace mxop::MXOP_TARGET
