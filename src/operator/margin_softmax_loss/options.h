// The options of the loss, and of the operators that do a part of it.
#pragma once

#include <optional>

#include "kernel/types.h"
#include "operator/margin_softmax_loss/rows.h"

namespace mxop {

enum class Reduction { kNone, kMean, kSum };

struct MarginSoftmaxOptions : Margin {
  Index ignore_label = -1;
  std::optional<Index> num_classes;
  bool check = true;
  bool return_pred = false;
  Index sub_centers = 1;
  Precision precision = Precision::kFloat32;
  std::optional<double> interclass_threshold;
  Reduction reduction = Reduction::kNone;
  bool use_sample_m2 = false, use_sample_m3 = false, use_hard_negatives = false;
  // A shard's classes start at first_class. It takes any other label for another shard's.
  bool is_shard = false;
  Index first_class = 0;
  std::optional<Index> gradient_samples;
  Index draw_stream = 0;
  Index classes_in_use = 0;  // On all shards. Label smoothing spreads over these.

  // InsightFace writes 0 for no filter.
  bool filters() const { return interclass_threshold.value_or(0) != 0; }
  bool has_negative_rule() const { return filters() || use_hard_negatives; }
  double filter_above() const { return filters() ? *interclass_threshold : kAboveAllCosines; }

  bool draws_smoothing() const {
    return gradient_samples && label_smoothing > 0 && (sub_centers > 1 || has_negative_rule());
  }
  double smoothing_floor() const {
    return draws_smoothing() ? (classes_in_use - 1.0) / *gradient_samples : 0;
  }
  // A shard cannot know RowGradient::share, which its draws need. So its sums get one more number:
  // zero on the way to the merge, and that share in the gradient that comes back.
  Index shard_sums_size() const { return kShardSumsSize + gradient_samples.has_value(); }
};

// A class's centres go through the kernels together, so their number bounds the workspace.
inline constexpr Index kMostSubCenters = 256;

}  // namespace mxop
