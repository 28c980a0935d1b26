// What the CPU's forward and backward passes share: the work on a block of centres.
//
// A block's cosines are stored centre by centre, so a vector holds one centre's cosines with
// several samples. Sums over classes are then plain vector additions, and the weight is the left
// operand of the product, which is read in place: no normalised or packed copy of it is ever made
// in memory.
#pragma once

#include <vector>

#include "kernel/cpu/class_blocks.h"
#include "kernel/cpu/narrow.h"
#include "kernel/cpu/rounded_gemm.h"
#include "kernel/cpu/rows.h"
#include "operator/margin_softmax_loss/margin_softmax_loss.h"

namespace mxop::MXOP_TARGET {

// The class of each row among the weight's, or kIgnored.
inline std::vector<Index> ReadTargets(const MarginSoftmaxInputs& job) {
  std::vector<Index> targets(job.data.rows);
  for (Index row = 0; row < job.data.rows; ++row) {
    if (job.options.check && job.IsBad(job.label[row])) job.FailBadLabel(job.label[row], row);
    targets[row] = job.TargetOf(row);
  }
  return targets;
}

// Blocks of whole classes.
template <class T>
ClassBlocks BlocksOfCentres(const MarginSoftmaxInputs& job, const Device& device) {
  // bfloat16 pairs the centres, so twice as many keep the data's product as deep: that is 13%
  // faster at batch 512 on a Zen 5.
  const Index most = (job.options.precision == Precision::kBfloat16 ? 2 : 1) * kCentresInBlock;
  // Whole classes fill more than half of that.
  static_assert(kCentresInBlock >= 2 * kLeastCentresInRun);
  static_assert(std::max(2 * kCentresInBlock, kMostSubCenters) <= kMostCentresInRun);
  const Index size = std::max<Index>(1, most / job.options.sub_centers) * job.options.sub_centers;
  return {job.weight.rows, size, 1.0 * PaddedBatch(job.data.rows) / kLanes<T> * job.weight.cols,
          device};
}

// The batch, rounded up to whole vectors. The rows past the batch are zero.
template <class T>
Index VectorBatch(Index batch) {
  return RoundUp(batch, kLanes<T>);
}

// Reads, from an array over the batch, the elements for a vector of pairs whose rows start at
// `first`.
template <class T>
struct AdjacentRows {
  Index first;

  template <class Element>
  MXOP_INLINE auto operator()(const Element* array) const {
    return LoadShort<kLanes<T>>(array + first);
  }
};

// The NegativeRule of each row of a padded batch.
template <class T>
struct RowRules {
  RowRules(const MarginSoftmaxOptions& options, const T* hard_above, const T* hard_shift)
      : filter_above(options.filter_above()), hard_above(hard_above), hard_shift(hard_shift) {}

  template <class OfRows>
  MXOP_INLINE NegativeRule<Vec<T>> Of(const OfRows& of_rows) const {
    return {Splat(filter_above), of_rows(hard_above), of_rows(hard_shift)};
  }

  template <bool kHasRule, class OfRows>
  MXOP_INLINE Vec<T> Values(Vec<T> cosines, const OfRows& of_rows) const {
    return kHasRule ? Of(of_rows).Value(cosines) : cosines;
  }

  T filter_above;
  const T *hard_above, *hard_shift;
};

// One key of draws.h for each lane of a Vec<T>.
template <class T>
using Keys = ShortVec<std::uint32_t, kLanes<T>>;

// As signed integers, which convert to floats in one instruction.
template <class U>
MXOP_INLINE auto Tickets(U row_keys, U centre_keys) {
  return Convert<std::int32_t>(Ticket(row_keys, centre_keys));
}

// The u of draws.h.
template <class T>
MXOP_INLINE Vec<T> UniformNumbers(Keys<T> row_keys, Keys<T> centre_keys) {
  return Convert<T>(Tickets(row_keys, centre_keys)) * T{kTicketUnit};
}

// A pair's row and its centre within the block share 32 bits.
static_assert(kMostListedRows * kMostCentresInRun <= 1ll << 32);

template <class U>
MXOP_INLINE U PlaceOfPair(U row, std::uint32_t centre) {
  return row * kMostCentresInRun + centre;
}
inline Index RowOfPlace(std::uint32_t place) { return place / kMostCentresInRun; }
inline Index CentreOfPlace(std::uint32_t place) { return place % kMostCentresInRun; }

// The kept cosines as a matrix of `centres` rows.
template <class T>
Matrix<T> KeptCosines(float* words, Index centres, Index batch) {
  return {reinterpret_cast<T*>(words), centres, VectorBatch<T>(batch), PaddedBatch(batch), 1};
}

template <class T>
void MeasureCentres(const Matrix<T>& weight, T* inverse_lengths) {
  for (Index i = 0; i < weight.rows; ++i) {
    const double length = Length(weight.Row(i), weight.cols);
    // A denormal inverse would be flushed, and the centre's cosines with it.
    const bool too_long = length > 1 / std::numeric_limits<T>::min();
    inverse_lengths[i] = too_long ? NAN : InverseLength<T>(length);
  }
}

// Turns the products of a block's weights with the directions into cosines.
template <class T>
void ScaleProducts(const Matrix<T>& products, const T* inverse_lengths) {
  for (Index i = 0; i < products.rows; ++i) {
    PutScaled(products.Row(i), products.Row(i), inverse_lengths[i], products.cols);
  }
}

// Of each class's centres, it leaves a sample the first of the nearest, and any NaN.
template <class T>
void HideFartherCentres(const Matrix<T>& cosines, Index sub_centers) {
  for (Index first = 0; sub_centers > 1 && first < cosines.rows; first += sub_centers) {
    for (Index n = 0; n < cosines.cols; n += kLanes<T>) {
      Vec<T> best = Splat(kHidden<T>);
      for (Index i = first; i < first + sub_centers; ++i) best = Max(Load(&cosines(i, n)), best);
      for (Index i = first; i < first + sub_centers; ++i) {
        const Vec<T> cosine = Load(&cosines(i, n));
        Store(&cosines(i, n), cosine < best ? Splat(kHidden<T>) : cosine);
        best = cosine == best ? Splat(std::numeric_limits<T>::max()) : best;
      }
    }
  }
}

template <class T>
void HideTargets(const Matrix<T>& cosines, Range centres, const std::vector<Index>& targets,
                 Index sub_centers) {
  for (std::size_t row = 0; row < targets.size(); ++row) {
    const Index first = targets[row] * sub_centers;
    if (first < centres.begin || first >= centres.end) continue;
    for (Index i = 0; i < sub_centers; ++i) cosines(first - centres.begin + i, row) = kHidden<T>;
  }
}

}  // namespace mxop::MXOP_TARGET
