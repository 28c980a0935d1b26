// InsightFace's AmSoftmax and LSoftmax: fully connected layers with a margin on the target's logit.
//
// output = data * weight^T. In training, the target's logit z = x.w becomes f(x, w). Both gradients
// of f lie in the plane of x and w, so the backward pass is that of the plain layer plus, for each
// row with label y and g = output_grad[n, y],
//
//   data_grad[n] += g (mixed w + data_own x),    weight_grad[y] += g (mixed x + weight_own w).
//
// AmSoftmax: where z >= 0, f = s cos(theta + margin) with cos(theta) = z / s. So
//
//   f = z cos(margin) - sin(margin) sqrt(s^2 - z^2),
//   mixed = f'(z) - 1 = cos(margin) - 1 + sin(margin) z / sqrt(s^2 - z^2).
//
// Rounding can put z at or above s. There the root is taken as zero, which continues f with the
// finite slope cos(margin).
//
// LSoftmax: f = (|x| |w| psi(c) + beta z) / (1 + beta), where c = cos(theta) and psi is the
// descending cosine of margin theta. With psi' by c, and dc/dx = w / (|x| |w|) - c x / |x|^2,
//
//   mixed = (psi' - 1) / (1 + beta),    data_own = (psi - c psi') |w| / |x| / (1 + beta),
//
// and likewise weight_own. psi' = +-margin sin(margin theta) / sin(theta) is a polynomial in c.
#pragma once

#include <cmath>

#include "kernel/angles.h"
#include "kernel/labels.h"
#include "kernel/tensor.h"

namespace mxop {

// Either margin, as of one forward pass.
struct LayerMargin {
  enum Kind { kAdditive, kMultiplicative } kind;
  double margin;
  double s;     // Of the first kind.
  double beta;  // Of the second.
};

struct TargetSlopes {
  double mixed = 0, data_own = 0, weight_own = 0;

  // False wherever no margin was applied.
  MXOP_SHARED bool any() const { return mixed != 0 || data_own != 0 || weight_own != 0; }
};

// What the forward pass leaves for the backward pass.
struct LayerRow {
  double label;
  TargetSlopes slopes;
};
inline constexpr Index kLayerRowSize = sizeof(LayerRow) / sizeof(double);

struct MarginLogit {
  double value;
  TargetSlopes slopes;
};

MXOP_SHARED MarginLogit AddAngle(double z, double margin, double s) {
  if (!(z >= 0)) return {z, {}};
  const double cos_margin = std::cos(margin), sin_margin = std::sin(margin);
  if (z >= s) return {z * cos_margin, {cos_margin - 1}};
  const double root = std::sqrt((s - z) * (s + z));
  return {z * cos_margin - sin_margin * root, {cos_margin - 1 + sin_margin * z / root}};
}

// A zero row has no angle, and gets no margin.
MXOP_SHARED MarginLogit MultiplyAngle(double z, double data_length, double weight_length,
                                      double margin, double beta) {
  if (data_length == 0 || weight_length == 0) return {z, {}};
  const double ratio = z / data_length / weight_length;
  const double c = ratio > 1 ? 1 : ratio < -1 ? -1 : ratio, theta = std::acos(c);
  const Descent psi = DescendingCosine(margin * theta, std::floor(margin * theta / kPi));
  // |psi'| is symmetric about a right angle. Unlike pi, zero leaves the sines their digits.
  const double acute = std::acos(std::fabs(c));
  const double slope =
      margin * (acute == 0 ? margin : std::fabs(std::sin(margin * acute)) / std::sin(acute));
  const double share = 1 / (1 + beta), own = share * (psi.value - c * slope);
  return {
      share * data_length * weight_length * psi.value + share * beta * z,
      {share * (slope - 1), own * weight_length / data_length, own * data_length / weight_length}};
}

template <class Xpu, class T>
struct MarginLayerForward {
  LayerMargin margin;
  bool training;  // Outside training the labels are not read: Module.predict has none.
  Tensor<Xpu, 2, T> data, weight;
  Labels label;
  Result<Xpu, 2, T> output;
  Result<Xpu, 2, double> slopes;

  MXOP_SHARED bool needs_lengths() const { return margin.kind == LayerMargin::kMultiplicative; }

  MXOP_SHARED void PutSlopes(Index row, const TargetSlopes& value) const {
    if (slopes.wanted())
      reinterpret_cast<LayerRow*>(slopes.data())[row] = {training ? label[row] : 0, value};
  }

  // Changes the target's logit in an output that holds the plain product. `dot` is that logit,
  // computed apart, for when the output was added to or skipped.
  MXOP_SHARED void PutMargin(Index row, Index target, T dot, double data_length,
                             double weight_length) const {
    const Index element = row * weight.size(0) + target;
    const bool holds_logit = output.request == Request::kWrite;
    const T z = holds_logit ? output.data()[element] : dot;
    const MarginLogit logit =
        needs_lengths() ? MultiplyAngle(z, data_length, weight_length, margin.margin, margin.beta)
                        : AddAngle(z, margin.margin, margin.s);
    output.Put(element, holds_logit ? logit.value : logit.value - z);
    PutSlopes(row, logit.slopes);
  }
};

template <class Xpu, class T>
struct MarginLayerBackward {
  Tensor<Xpu, 2, T> output_grad, data, weight;
  Labels label;
  Tensor<Xpu, 2, double> slopes;
  Result<Xpu, 2, T> data_grad, weight_grad;

  MXOP_SHARED const TargetSlopes& Slopes(Index row) const {
    return reinterpret_cast<const LayerRow*>(slopes.dptr_)[row].slopes;
  }

  // These two add the margin's part to element k of the row's gradient, or of its target's.
  MXOP_SHARED void CorrectData(Index row, Index target, Index k) const {
    At(data_grad.tensor, row, k) +=
        At(output_grad, row, target) *
        (Slopes(row).mixed * At(weight, target, k) + Slopes(row).data_own * At(data, row, k));
  }
  MXOP_SHARED void CorrectWeight(Index row, Index target, Index k) const {
    At(weight_grad.tensor, target, k) +=
        At(output_grad, row, target) *
        (Slopes(row).mixed * At(data, row, k) + Slopes(row).weight_own * At(weight, target, k));
  }

  MXOP_SHARED static T& At(const Tensor<Xpu, 2, T>& matrix, Index row, Index col) {
    return matrix.dptr_[row * matrix.size(1) + col];
  }
};

// For `verbose`: the sum of an array's squares, delivered to the host's memory.
template <class Xpu, class T>
struct SumOfSquares {
  Tensor<Xpu, 2, T> values;
  double* sum;
};

}  // namespace mxop
