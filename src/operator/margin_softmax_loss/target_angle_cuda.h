// The angle between a row and its class on the GPU, in double.
#pragma once

#include "kernel/cuda/rows.h"
#include "operator/margin_softmax_loss/margin_softmax_loss.h"

namespace mxop::cuda {

// 1 / length to double's precision, which the target's angle needs.
template <class T>
__device__ double ExactInverseLength(Warp warp, const StoredRows& matrix, Index row) {
  if (sizeof(T) == sizeof(double)) {
    return InverseLength<T>(Length(warp, matrix.As<T>().Row(row), matrix.cols));
  }
  double squares = 0;
  Spread(warp, 0, matrix.cols, [&](Index i) {
    const double value = matrix.Get<T>(row, i);
    squares += value * value;
  });
  return InverseLengthOfSquares<T>(Sum(warp, squares));
}

template <class T>
__device__ void ConsiderCentre(Warp warp, const MarginSoftmaxInputs& job, Index n, Index target,
                               Index centre, RowSummary& row) {
  const Index w = target * job.options.sub_centers + centre;
  const double inverse_length = ExactInverseLength<T>(warp, job.weight, w);
  const auto u = [&](Index i) { return job.data.Get<T>(n, i) * row.inverse_length; };
  const auto v = [&](Index i) { return job.weight.Get<T>(w, i) * inverse_length; };
  double cosine = 0, across_squared = 0, along = 0;
  Spread(warp, 0, job.data.cols, [&](Index i) { cosine += u(i) * v(i); });
  cosine = Sum(warp, cosine);
  Spread(warp, 0, job.data.cols, [&](Index i) {
    const double across = v(i) - cosine * u(i);
    across_squared += across * across, along += across * u(i);
  });
  across_squared = Sum(warp, across_squared);
  row.target.Consider(centre, inverse_length, cosine, across_squared, Sum(warp, along));
}

// Fills in row.target, for row n, whose inverse length `row` holds. `target` may be kIgnored.
template <class T>
__device__ void MeasureTarget(Warp warp, const MarginSoftmaxInputs& job, Index n, Index target,
                              RowSummary& row) {
  for (Index i = 0; target != kIgnored && i < job.options.sub_centers; ++i) {
    ConsiderCentre<T>(warp, job, n, target, i, row);
  }
}

}  // namespace mxop::cuda
