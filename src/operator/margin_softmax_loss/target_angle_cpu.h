// The angle between a row and its class on the CPU, in double.
#pragma once

#include "kernel/cpu/narrow.h"
#include "kernel/cpu/rows.h"
#include "operator/margin_softmax_loss/margin_softmax_loss.h"

namespace mxop::MXOP_TARGET {

// Elements [first, first + count) of a row, as doubles, times `factor`.
template <class T>
MXOP_INLINE Vec<double> LoadScaled(const T* row, double factor, Index first, Index count) {
  ShortVec<T, kLanes<double>> narrow{};
  if (count >= kLanes<double>) {
    std::memcpy(&narrow, row + first, sizeof(narrow));
  } else {
    for (int lane = 0; lane < count; ++lane) narrow[lane] = row[first + lane];
  }
  return Convert<double>(narrow) * factor;
}

// 1 / length to double's precision, which the target's angle needs.
template <class T>
double ExactInverseLength(const T* row, Index dim) {
  if constexpr (std::is_same_v<T, double>) return InverseLength<T>(Length(row, dim));
  const double squares = SumOver<double>(dim, [=](Index i, Index n) {
    const Vec<double> values = LoadScaled(row, 1, i, n);
    return values * values;
  });
  return InverseLengthOfSquares<T>(squares);
}

template <class T>
void ConsiderCentre(const T* x, const T* w, Index dim, Index centre, RowSummary& row) {
  const double inverse_length = ExactInverseLength(w, dim);
  const auto u = [&](Index i, Index n) { return LoadScaled(x, row.inverse_length, i, n); };
  const auto v = [&](Index i, Index n) { return LoadScaled(w, inverse_length, i, n); };
  const double cosine = SumOver<double>(dim, [&](Index i, Index n) { return u(i, n) * v(i, n); });
  const auto across = [&](Index i, Index n) { return v(i, n) - cosine * u(i, n); };
  row.target.Consider(
      centre, inverse_length, cosine,
      SumOver<double>(dim, [&](Index i, Index n) { return across(i, n) * across(i, n); }),
      SumOver<double>(dim, [&](Index i, Index n) { return across(i, n) * u(i, n); }));
}

// One thread's windows on a row and a centre.
template <class T>
struct RowScratch {
  WideRows<T> data, weight;
};

template <class T>
std::vector<RowScratch<T>> TakeRowScratch(Arena& arena, const MarginSoftmaxInputs& job,
                                          const Device& device) {
  const double work = 1.0 * job.data.rows * job.data.cols * job.options.sub_centers;
  return ForEachThread(arena, ThreadsFor(device.threads, work, job.data.rows), [&](Arena& own) {
    return RowScratch<T>{{own, job.data, 1}, {own, job.weight, 1}};
  });
}

// Fills in row.target, for a row `x` whose inverse length `row` holds. `target` may be kIgnored.
template <class T>
void MeasureTarget(const MarginSoftmaxInputs& job, const T* x, const WideRows<T>& weight,
                   Index target, RowSummary& row) {
  const Index sub_centers = job.options.sub_centers;
  for (Index i = 0; target != kIgnored && i < sub_centers; ++i) {
    ConsiderCentre(x, weight.ReadRow(target * sub_centers + i), job.data.cols, i, row);
  }
}

}  // namespace mxop::MXOP_TARGET
