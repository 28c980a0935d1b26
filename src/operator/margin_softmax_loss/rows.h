// The loss's scalar formulas: everything that concerns one row of the batch, on every device.
// margin_softmax_loss.h derives them.
#pragma once

#include <cmath>

#include "kernel/angles.h"

namespace mxop {

// What happens once the margin would carry the angle past pi, where the cosine rises again.
enum class Fallback { kMonotone, kLinear, kEasy, kNone, kClip };

// Whether the margin is differentiated, or counts as a constant shift of the target's cosine.
enum class MarginGradient { kExact, kStraight };

struct Margin {
  double scale = 64;
  double m1 = 1, m2 = 0, m3 = 0;
  Fallback fallback = Fallback::kMonotone;
  MarginGradient margin_gradient = MarginGradient::kExact;
  double label_smoothing = 0;
};

// Lower than any cosine: the start of a running maximum.
inline constexpr double kBelowAllCosines = -2;
inline constexpr double kAboveAllCosines = 2;

// What another class's cosine counts as. V is a number, or a vector with one sample in each lane.
template <class V>
struct NegativeRule {
  V filter_above;            // InsightFace's filter: such a class is taken for the same person.
  V hard_above, hard_shift;  // CurricularFace's weight on the classes that beat the target.

  MXOP_SHARED V Value(V cosine) const {
    return cosine > filter_above ? V{}
           : cosine > hard_above ? cosine * (hard_shift + cosine)
                                 : cosine;
  }
  MXOP_SHARED V Slope(V cosine) const {
    return cosine > filter_above ? V{} : cosine > hard_above ? hard_shift + 2 * cosine : V{} + 1;
  }
};

// 1 / length, or 0 for a row too short to have a direction: its cosines and gradient are zero. The
// threshold keeps 1 / length, and gradients that carry it, within T's range.
template <class T>
MXOP_SHARED double InverseLength(double length) {
  constexpr double kShortest = sizeof(T) == 4 ? 1e-30 : 1e-290;
  return length < kShortest ? 0 : 1 / length;
}

// The same from the squares of a float32 row, summed in double. NaN if an element is not finite.
template <class T>
MXOP_SHARED double InverseLengthOfSquares(double squares) {
  return std::isfinite(squares) ? InverseLength<T>(std::sqrt(squares)) : NAN;
}

// The angle between a row and the nearest centre of its class.
struct TargetAngle {
  double centre = -1;  // Among the class's centres. Negative if the class is not in this weight.
  double cosine = 0, sine = 1;
  double inverse_length = 0;  // Of the centre.

  MXOP_SHARED bool exists() const { return centre >= 0; }
  MXOP_SHARED double radians() const { return std::atan2(sine, cosine); }

  // Turns a gradient of the angle into one of the cosine. That grows as 1 / sine, but only ever
  // multiplies v - c u or u - c v, whose length is the sine.
  MXOP_SHARED double CosineGradient(double angle_grad) const {
    // Below this the part of v across u is rounding noise. The loss has a cone's tip there, and
    // zero is the natural subgradient. The product keeps a NaN.
    constexpr double kParallel = 1e-14;
    return sine < kParallel ? 0 * angle_grad : -angle_grad / sine;
  }

  // Takes the squared length of v - c u, and its product with u. That product is c's rounding
  // error, which must not pass for an angle. A centre without a direction has none.
  MXOP_SHARED void Consider(Index other_centre, double other_inverse_length, double other_cosine,
                            double across_squared, double along) {
    other_cosine += along;
    if (exists() && !(other_cosine > cosine) && other_cosine == other_cosine) return;
    centre = static_cast<double>(other_centre);
    cosine = other_cosine;
    sine = other_inverse_length == 0 ? 1 : std::sqrt(std::fabs(across_squared - along * along));
    inverse_length = other_inverse_length;
  }
};

struct ScalarExp {
  template <class T>
  MXOP_SHARED T operator()(T x) const {
    return std::exp(x);
  }
};

// What the classes other than the target contribute, with their cosines as NegativeRule has them.
// V is a number, or a vector with one sample in each lane.
template <class V>
struct OtherClassesOf {
  V top_cosine = V{} + kBelowAllCosines;
  V exp_sum{};  // Of exp(scale (cosine - top_cosine)).
  V cosine_sum{};

  template <class Scale, class Exponential = ScalarExp>
  MXOP_SHARED void Merge(const OtherClassesOf& more, Scale scale, Exponential exp = {}) {
    const V top = more.top_cosine > top_cosine ? more.top_cosine : top_cosine;
    exp_sum = exp_sum * exp(scale * (top_cosine - top)) +
              more.exp_sum * exp(scale * (more.top_cosine - top));
    top_cosine = top;
    cosine_sum += more.cosine_sum;
  }
};
using OtherClasses = OtherClassesOf<double>;

// What the forward pass leaves for the backward pass.
struct RowSummary {
  double label = 0;
  OtherClasses others;
  TargetAngle target;
  double inverse_length = 0;  // Of the data row.
  double m2 = 0, m3 = 0;      // The row's own.
  double hard_above = kAboveAllCosines, hard_shift = 0;
  double classes = 0;
  double best_cosine = kBelowAllCosines;  // With return_pred: the prediction's, or NaN.
};
inline constexpr Index kRowSummarySize = sizeof(RowSummary) / sizeof(double);

// The target's logit over scale, and its derivatives by the angle and the margins.
struct TargetLogit {
  double value, by_angle, by_m2, by_m3;
};

MXOP_SHARED TargetLogit ApplyMargin(const RowSummary& row, const Margin& margin) {
  constexpr double kClippedAngle = 0.001;  // AdaFace's.
  const double cosine = row.target.cosine, sine = row.target.sine, m2 = row.m2;
  const double phi = margin.m1 * row.target.radians() + m2;
  if (!std::isfinite(m2 + row.m3)) return {NAN, NAN, NAN, NAN};  // No fallback may hide that.
  if (margin.fallback == Fallback::kEasy && cosine < 0) return {cosine, -sine, 0, 0};
  if (margin.fallback == Fallback::kLinear && phi > kPi) {
    return {cosine - m2 * std::sin(m2) - row.m3, -sine, -std::sin(m2) - m2 * std::cos(m2), -1};
  }
  if (margin.fallback == Fallback::kClip && (phi < kClippedAngle || phi > kPi - kClippedAngle)) {
    return {(phi < kClippedAngle ? 1 : -1) * std::cos(kClippedAngle) - row.m3, 0, 0, -1};
  }
  const double half_turns = margin.fallback == Fallback::kMonotone ? std::floor(phi / kPi) : 0;
  const Descent curve = DescendingCosine(phi, half_turns);
  return {curve.value - row.m3, margin.m1 * curve.slope, curve.slope, -1};
}

// lse - t: the log of the odds against the target. -infinity if there is no other class.
MXOP_SHARED double LogOddsAgainst(const RowSummary& row, double target_logit, double scale) {
  return scale * (row.others.top_cosine - target_logit) + std::log(row.others.exp_sum);
}

// Zero for a row without a target.
MXOP_SHARED double RowLoss(const RowSummary& row, const Margin& margin) {
  if (!row.target.exists()) return 0;
  const double target = ApplyMargin(row, margin).value;
  const double odds = LogOddsAgainst(row, target, margin.scale);
  const double loss = (odds > 0 ? odds : 0) + std::log1p(std::exp(-std::fabs(odds)));
  if (margin.label_smoothing == 0) return loss;
  const double mean = (target + row.others.cosine_sum) / row.classes;
  return loss + margin.label_smoothing * margin.scale * (target - mean);
}

struct RowGradient {
  // Another class's cosine gets others * exp(scale (cosine - top_cosine)) + uniform.
  double others = 0, uniform = 0;
  double angle = 0;  // The target's.
  double m2 = 0, m3 = 0;
  double share = 1;  // This weight's part of the sum over the other classes. A shard's is less.
};

MXOP_SHARED RowGradient RowLossGradient(const RowSummary& row, const Margin& margin,
                                        double loss_grad) {
  TargetLogit target = ApplyMargin(row, margin);
  if (margin.margin_gradient == MarginGradient::kStraight) {
    target.by_angle = -row.target.sine;
    target.by_m2 = target.by_m3 = 0;
  }
  const double wrong = 1 / (1 + std::exp(-LogOddsAgainst(row, target.value, margin.scale)));
  const double factor = loss_grad * margin.scale, share = margin.label_smoothing / row.classes;
  const double logit_grad = factor * (margin.label_smoothing - share - wrong);
  RowGradient grad;
  // The product with zero keeps a NaN.
  grad.others = row.others.exp_sum == 0 ? 0 * factor : factor * wrong / row.others.exp_sum;
  grad.uniform = -factor * share;
  grad.angle = logit_grad * target.by_angle;
  grad.m2 = logit_grad * target.by_m2;
  grad.m3 = logit_grad * target.by_m3;
  return grad;
}

// All that the loss needs to know of a row from one shard of the classes, or the gradient of that.
// It is a differentiable function of the row and the shard's centres, and knows nothing of margins.
struct ShardSums {
  double soft_top = 0;  // log(sum of exp(scale cosine)) / scale over the other classes.
  double cosine_sum = 0;
  double angle = 0;  // Zero unless the shard holds the target.

  MXOP_SHARED static ShardSums Of(const RowSummary& row, double scale) {
    return {row.others.top_cosine + std::log(row.others.exp_sum) / scale, row.others.cosine_sum,
            row.target.exists() ? row.target.radians() : 0};
  }

  // With these as the gradient of Of(row): d soft_top / d cosine is the class's share of exp_sum.
  MXOP_SHARED RowGradient PulledBack(const RowSummary& row) const {
    RowGradient grad;
    grad.others = row.others.exp_sum == 0 ? 0 * soft_top : soft_top / row.others.exp_sum;
    grad.uniform = cosine_sum;
    grad.angle = angle;
    return grad;
  }
};
inline constexpr Index kShardSumsSize = sizeof(ShardSums) / sizeof(double);

}  // namespace mxop
