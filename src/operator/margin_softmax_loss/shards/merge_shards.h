// The loss's third part, from the ShardSums of all shards. A row is a few numbers, all in double.
//
// Over all shards, exp(scale soft_top) adds up to the sum over the other classes, and the angles to
// the target's, since only one shard has one.
#pragma once

#include "operator/margin_softmax_loss/margin_softmax_loss.h"

namespace mxop {

// Either pass. The arrays of the other one are absent.
template <class Xpu, class T>
struct MergeShards {
  MarginSoftmaxOptions options;
  bool is_backward;
  Tensor<Xpu, 3, T> sums;
  Labels label;  // Only tells the ignored rows. Whoever split the classes has checked the others.
  SampleMargins<Xpu, T> margins;
  Result<Xpu, 1, T> loss;
  Tensor<Xpu, 1, T> loss_grad;
  Result<Xpu, 3, T> sums_grad;
  SampleMarginGrads<Xpu, T> margin_grads;

  MXOP_SHARED Index shards() const { return sums.size(0); }
  MXOP_SHARED Index batch() const { return sums.size(1); }
  MXOP_SHARED bool Counts(Index n) const {
    return label[n] != static_cast<double>(options.ignore_label);
  }

  MXOP_SHARED Index Place(Index shard, Index n) const {
    return (shard * batch() + n) * sums.size(2);
  }
  MXOP_SHARED const ShardSums& Sums(Index shard, Index n) const {
    return *reinterpret_cast<const ShardSums*>(sums.dptr_ + Place(shard, n));
  }

  MXOP_SHARED RowSummary Merged(Index n) const {
    RowSummary row;
    double angle = 0;
    for (Index shard = 0; shard < shards(); ++shard) {
      const ShardSums& part = Sums(shard, n);
      row.others.Merge({part.soft_top, 1, part.cosine_sum}, options.scale);
      angle += part.angle;
    }
    row.target.centre = Counts(n) ? 0 : -1;
    row.target.cosine = std::cos(angle);
    row.target.sine = std::sin(angle);
    row.classes = static_cast<double>(options.classes_in_use);
    margins.PutInto(row, n, options);
    return row;
  }

  MXOP_SHARED void Put(Index n) const {
    const RowSummary row = Merged(n);
    if (!is_backward) return loss.Put(n, RowLoss(row, options));
    const RowGradient grad =
        Counts(n) ? RowLossGradient(row, options, loss_grad.dptr_[n]) : RowGradient{};
    margin_grads.Put(n, grad);
    for (Index shard = 0; shard < shards(); ++shard) {
      const double below_top = Sums(shard, n).soft_top - row.others.top_cosine;
      const double exp_sum = Counts(n) ? std::exp(options.scale * below_top) : 0;
      const Index first = Place(shard, n);
      sums_grad.Put(first, grad.others * exp_sum);
      sums_grad.Put(first + 1, grad.uniform);
      sums_grad.Put(first + 2, grad.angle);
      if (sums.size(2) == kShardSumsSize) continue;
      sums_grad.Put(first + kShardSumsSize, exp_sum == 0 ? 0 : exp_sum / row.others.exp_sum);
    }
  }
};

}  // namespace mxop
