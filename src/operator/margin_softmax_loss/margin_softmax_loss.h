// Cross-entropy over scaled cosines, with a margin on the target's angle.
//
// Write x and w for rows of data and weight, u and v for their directions, and c = u.v. A margin
// changes one logit in each row, so the work falls into three parts:
//
//  * The other classes, O(N C D), know nothing of margins. They give
//    lse = log sum_{j != y} exp(scale c_j), held as the largest cosine and the sum relative to it.
//  * The target, O(N D), gives the angle theta = atan2(|v - c u|, c), in double. Unlike acos(c),
//    this is accurate, and has a bounded gradient, at 0 and pi.
//  * The margin, O(N), gives the target's logit t(theta) and loss = softplus(lse - t). Smoothing by
//    e adds e (t - the mean of all C logits).
//
// Backward, q = sigmoid(lse - t) is the probability of a wrong class: dloss/dlse = q, and
// dloss/dt = e - e/C - q. Another class's cosine gets g_j = scale (q exp(scale c_j - lse) - e/C),
// and through dc/dx = (v - c u)/|x| and dc/dw = (u - c v)/|w|,
//
//   dx = (sum_j g_j v_j - u sum_j g_j c_j) / |x|,    dw = (sum_n g_n u_n - v sum_n g_n c_n) / |w|.
//
// The target adds dtheta/dx = -(v - c u) / (|x| sin(theta)), and likewise for w.
//
// With sub-centres, all of a class's rows but the nearest are "hidden" from a sample, as its own
// class's are: they enter no sum and get no gradient.
//
// A NegativeRule replaces c_j by f(c_j) in the sums, which multiplies g_j by f'(c_j).
//
// A shard holds some of the classes, and does the first two parts only. Its output is ShardSums,
// from which merge_shards.h does the third.
//
// With gradient_samples, the sums over j and n take only some of the g: see draws.h.
#pragma once

#include <algorithm>
#include <limits>

#include "kernel/labels.h"
#include "kernel/stored_rows.h"
#include "kernel/workspace.h"
#include "operator/margin_softmax_loss/kept_memory.h"
#include "operator/margin_softmax_loss/sampled_gradient/draws.h"

namespace mxop {

// In place of a hidden cosine. Its exponential is zero, and it is finite so that its product with
// that zero is zero too.
template <class T>
inline constexpr T kHidden = std::numeric_limits<T>::lowest();

// What both passes are given.
struct MarginSoftmaxInputs {
  MarginSoftmaxOptions options;
  StoredRows data, weight;
  Labels label;
  const std::int32_t* seed;  // On the job's device. Null without gradient_samples.

  MXOP_SHARED DrawKeys Keys() const {
    return {seed ? *seed : 0, options.draw_stream, options.first_class, options.sub_centers};
  }

  MXOP_SHARED Index classes() const { return weight.rows / options.sub_centers; }

  MXOP_SHARED bool IsIgnored(double value) const {
    return value == static_cast<double>(options.ignore_label);
  }
  MXOP_SHARED bool HasNoTargetHere(double value) const {
    return IsIgnored(value) ||
           (options.is_shard && !IsClass(value - options.first_class, classes()));
  }
  MXOP_SHARED bool Counts(Index row) const { return row < data.rows && !IsIgnored(label[row]); }

  MXOP_SHARED bool IsBad(double value) const {
    return !HasNoTargetHere(value) && !IsClass(value - options.first_class, classes());
  }
  // The row's class within this weight, or kIgnored.
  MXOP_SHARED Index TargetOf(Index row) const {
    const double value = label[row];
    return HasNoTargetHere(value) || IsBad(value) ? kIgnored
                                                  : static_cast<Index>(value) - options.first_class;
  }

  // Whose cosines an array of so many float32 has room for.
  template <class T>
  Index CentresThatFit(Index words) const {
    const Index centre_bytes = PaddedBatch(data.rows) * sizeof(T);
    return centre_bytes == 0 ? 0
                             : std::min<Index>(weight.rows, words * sizeof(float) / centre_bytes);
  }

  bool CanListPairs() const { return PairListWords(options, data.rows, weight.rows) > 0; }

  // The weight's row for a sample. The summary may be noise, if the forward pass failed.
  MXOP_SHARED Index TargetRow(Index target, const TargetAngle& angle) const {
    const bool valid = IsClass(angle.centre, options.sub_centers);
    return target * options.sub_centers + (valid ? static_cast<Index>(angle.centre) : 0);
  }

  [[noreturn]] void FailBadLabel(double value, Index row) const {
    mxop::FailBadLabel(value, row, classes(), options.ignore_label);
  }
};

// Each row's own margins, which are added to the options'.
template <class Xpu, class T>
struct SampleMargins {
  Tensor<Xpu, 1, T> m2, m3;

  MXOP_SHARED void PutInto(RowSummary& row, Index n, const MarginSoftmaxOptions& options) const {
    row.m2 = options.m2 + (options.use_sample_m2 ? m2.dptr_[n] : 0);
    // No angle in radians, but an error would have to wait for the array. float32's pi is the
    // larger.
    if (std::fabs(row.m2) > static_cast<float>(kPi)) row.m2 = NAN;
    row.m3 = options.m3 + (options.use_sample_m3 ? m3.dptr_[n] : 0);
  }
};

template <class Xpu, class T>
struct SampleMarginGrads {
  Result<Xpu, 1, T> m2, m3;

  MXOP_SHARED void Put(Index n, const RowGradient& grad) const {
    m2.Put(n, grad.m2);
    m3.Put(n, grad.m3);
  }
};

// A row's share in the output. A mean over no rows is zero.
MXOP_SHARED double ShareOfRow(Reduction reduction, Index counted_rows) {
  return reduction == Reduction::kMean && counted_rows > 0 ? 1.0 / counted_rows : 1;
}

template <class Xpu, class T>
struct MarginSoftmaxForward : MarginSoftmaxInputs {
  bool expects_backward;
  bool draws;  // Whether that pass is to be sampled.
  SampleMargins<Xpu, T> margins;
  Tensor<Xpu, 1, T> hard_above, hard_shift;
  Result<Xpu, 1, T> loss;  // A shard has the next two in its place.
  Result<Xpu, 2, double> shard_sums;
  Result<Xpu, 1, T> best_cosine;
  Labels pred;
  Result<Xpu, 2, double> row_summaries;
  Result<Xpu, 1, T> inverse_lengths;  // Of the weight's rows.
  Result<Xpu, 1, float> kept_cosines;
  Result<Xpu, 1, std::int32_t> kept_centres;  // Their number. With a seed, Pairs follows.
  Result<Xpu, 1, std::int32_t> counted_rows;

  MXOP_SHARED bool reduces() const { return options.reduction != Reduction::kNone; }

  // A row's summary before any class has been seen.
  MXOP_SHARED RowSummary StartRow(Index n, double inverse_length) const {
    RowSummary row;
    row.label = label[n];
    row.inverse_length = inverse_length;
    margins.PutInto(row, n, options);
    row.classes = static_cast<double>(classes());
    if (IsBad(label[n]))
      row.target = {0, NAN, NAN, NAN};  // Without a check, this is what shows it.
    if (!options.use_hard_negatives) return row;
    // The floor keeps hidden cosines hidden. No comparison would show a NaN, so the row must.
    row.hard_above = std::fmax(hard_above.dptr_[n], kBelowAllCosines);
    row.hard_shift = hard_shift.dptr_[n];
    if (std::isnan(hard_above.dptr_[n]) || !std::isfinite(row.hard_shift)) row.inverse_length = NAN;
    return row;
  }

  // `best_centre` matters only with return_pred. It is negative if there is none.
  MXOP_SHARED void PutRow(Index n, const RowSummary& row, Index best_centre) const {
    if (loss.wanted() && !reduces()) loss.Put(n, RowLoss(row, options));
    if (shard_sums.wanted()) {
      double* sums = shard_sums.data() + n * shard_sums.tensor.size(1);
      *reinterpret_cast<ShardSums*>(sums) =
          Counts(n) ? ShardSums::Of(row, options.scale) : ShardSums{};
      if (seed) sums[kShardSumsSize] = 0;
    }
    best_cosine.Put(n, row.best_cosine);
    if (options.return_pred) {
      pred.Put(n, best_centre < 0 ? -1 : options.first_class + best_centre / options.sub_centers);
    }
    if (row_summaries.wanted()) reinterpret_cast<RowSummary*>(row_summaries.data())[n] = row;
  }

  // Last, if the job reduces: the sum of all rows' RowLoss, and how many of them count.
  MXOP_SHARED void PutReduced(double total, Index counted) const {
    loss.Put(0, total * ShareOfRow(options.reduction, counted));
    counted_rows.Put(0, static_cast<std::int32_t>(counted));
  }

  MXOP_SHARED void PutKept(Index centres, Pairs pairs) const {
    kept_centres.Put(0, static_cast<std::int32_t>(centres));
    if (seed) kept_centres.Put(1, static_cast<std::int32_t>(pairs));
  }

  // The k of draws that are final in this pass. A shard cannot know its share of a row's sum yet,
  // so it goes by its share of the classes.
  double Samples() const {
    return 1.0 * *options.gradient_samples * classes() / options.classes_in_use;
  }

  // How many centres the CPU keeps the cosines of.
  Index KeptCentres() const {
    const bool keeps = expects_backward && kept_cosines.wanted();
    return keeps ? CentresThatFit<T>(ElementCount(kept_cosines.tensor)) : 0;
  }
};

// The numbers of each row that the walk over the centres reads, as arrays that load in vectors.
// They go on past the batch, where they are those of a row that does not count.
template <class T>
struct RowFactors {
  RowFactors(Arena& arena, Index rows)
      : top_cosine(arena.Take<T>(rows)),
        others(arena.Take<T>(rows)),
        uniform(arena.Take<T>(rows)),
        hard_above(arena.Take<T>(rows)),
        hard_shift(arena.Take<T>(rows)),
        floor(arena.Take<T>(rows)),
        key(arena.Take<std::uint32_t>(rows)),
        target(arena.Take<double>(rows)) {}

  MXOP_SHARED void Put(Index n, const RowSummary& row, const RowGradient& grad) const {
    top_cosine[n] = row.others.top_cosine;
    others[n] = grad.others;
    uniform[n] = grad.uniform;
    hard_above[n] = row.hard_above;
    hard_shift[n] = row.hard_shift;
    target[n] = row.target.CosineGradient(grad.angle);
  }

  T *top_cosine, *others, *uniform, *hard_above, *hard_shift;
  T* floor;  // This and the key are those of draws.h, and are set only with a seed.
  std::uint32_t* key;
  double* target;  // The gradient of the target's cosine.
};

template <class Xpu, class T>
struct MarginSoftmaxBackward : MarginSoftmaxInputs {
  Tensor<Xpu, 1, T> loss_grad;  // A shard has the next in its place.
  Tensor<Xpu, 2, double> shard_sums_grad;
  Tensor<Xpu, 2, double> row_summaries;
  Tensor<Xpu, 1, T> inverse_lengths;
  Tensor<Xpu, 1, float> kept_cosines;
  Tensor<Xpu, 1, std::int32_t> kept_centres, counted_rows;
  StoredRows data_grad, weight_grad;
  SampleMarginGrads<Xpu, T> margin_grads;
  double samples;  // The option, which a GPU cannot take out of its std::optional.

  MXOP_SHARED const RowSummary& Summary(Index n) const {
    return reinterpret_cast<const RowSummary*>(row_summaries.dptr_)[n];
  }

  // Delivers the gradients of the row's margins, and notes the rest. `n` may be padding.
  MXOP_SHARED void StartRow(Index n, const RowFactors<T>& factors) const {
    const RowGradient grad = Counts(n) ? GradientOfCountedRow(n) : RowGradient{};
    if (n < data.rows) margin_grads.Put(n, grad);
    factors.Put(n, Counts(n) ? Summary(n) : RowSummary{}, grad);
    if (!seed) return;
    factors.floor[n] = Counts(n) ? Summary(n).others.exp_sum / (grad.share * samples) : INFINITY;
    factors.key[n] = Keys().OfRow(n);
  }

  MXOP_SHARED RowGradient GradientOfCountedRow(Index n) const {
    if (options.is_shard) {
      const double* sums = shard_sums_grad.dptr_ + n * shard_sums_grad.size(1);
      RowGradient grad = reinterpret_cast<const ShardSums*>(sums)->PulledBack(Summary(n));
      if (seed) grad.share = std::fmin(sums[kShardSumsSize], 1.0);
      return grad;
    }
    const double grad =
        options.reduction == Reduction::kNone
            ? loss_grad.dptr_[n]
            : loss_grad.dptr_[0] * ShareOfRow(options.reduction, counted_rows.dptr_[0]);
    return RowLossGradient(Summary(n), options, grad);
  }

  // `count` is the first value of kept_centres, which is noise if the forward pass failed.
  Index KeptCentres(Index count) const {
    return std::clamp<Index>(count, 0, CentresThatFit<T>(ElementCount(kept_cosines)));
  }
};

}  // namespace mxop
