// The cosines of a batch with one block of centres on the CPU: exact ones, or the screen's rough
// ones with a second look at some. The loss's forward pass and the search for the best classes
// share it.
#pragma once

#include <optional>

#include "kernel/cpu/screen.h"
#include "kernel/cpu/select.h"
#include "kernel/cpu/transpose.h"
#include "operator/margin_softmax_loss/class_blocks_cpu.h"

namespace mxop::MXOP_TARGET {

// The directions of up to `padded` rows, in each form that a product reads.
template <class T>
struct BatchDirections {
  // Only float32 can be screened.
  BatchDirections(Arena& arena, Index padded, Index dim, bool screens, Isa isa)
      : rows(arena.TakeMatrix<T>(padded, dim)), buffer(arena.Take<T>(PackedSize<T>(dim, padded))) {
    if (screens) bytes.emplace(arena, isa, padded, dim);
  }

  Matrix<T> rows;
  T* buffer;
  std::optional<ScreenedBatch> bytes;
  Panels<T> panels{};
  Index count = 0;  // The rows after these are padding.
};

// One thread's. Its matrices have a row for each centre of the block, and whole vectors of columns.
template <class T>
class BlockCosines {
 public:
  BlockCosines(Arena& arena, const MarginSoftmaxInputs& job, const BatchDirections<T>& batch,
               Index centres, Isa isa)
      : stored_(job.weight),
        window_(arena, job.weight, centres),
        gemm_(arena, job.options.precision, isa, centres, job.weight.cols),
        inverse_lengths_(arena.Take<T>(centres)) {
    if (!batch.bytes) return;
    screen_.emplace(arena, *batch.bytes, centres, job.weight.cols);
    doubts_ = arena.Take<std::uint32_t>((centres / kPairsPerLook + 2) * batch.rows.rows);
  }

  // Once for all threads, after the first `count` rows are filled.
  void Prepare(BatchDirections<T>& batch, Index count) const {
    const Matrix<T> rows = batch.rows.Rows(0, VectorBatch<T>(count));
    Fill(rows.Rows(count, rows.rows - count), T{0});
    batch.count = count;
    batch.panels = gemm_.Pack(rows.Transposed(), batch.buffer);
    if constexpr (std::is_same_v<T, float>) {
      if (batch.bytes) batch.bytes->Round(rows);
    }
  }

  void Start(const BatchDirections<T>& batch, Range centres, Range next) {
    batch_ = &batch, weight_ = window_.Read(centres), next_ = {MemoryOf<T>(stored_, next)};
  }

  void Compute(const Matrix<T>& cosines) {
    gemm_.Multiply(weight_, batch_->panels, cosines, {}, std::exchange(next_, {}));
    MeasureCentres(weight_, inverse_lengths_);
    ScaleProducts(cosines, inverse_lengths_);
  }

  // After Compute or Round.
  const T* inverse_lengths() const { return inverse_lengths_; }

  // The rest is for a batch with bytes. This returns the centres' errors.
  const float* Round() const {
    MeasureCentres(weight_, inverse_lengths_);
    screen_->Round(weight_, inverse_lengths_);
    return screen_->errors();
  }

  // After Round.
  void Estimate(const Matrix<T>& cosines) { screen_->Multiply(cosines, std::exchange(next_, {})); }

  // Gives the estimates for which doubts(cosines, bounds, first_row) is true the bits that Compute
  // would. Returns false, and does nothing, if Compute would be faster.
  template <class Doubts>
  bool LookAgain(const Matrix<T> cosines, const Doubts doubts) const {
    const Index most = cosines.rows * cosines.cols / kPairsPerLook;
    const auto lanes = LaneIndices<T>();
    const Bits<T> rows = batch_->count;
    const float *row_errors = batch_->bytes->errors(), *centre_errors = screen_->errors();
    Index count = 0;
    for (Index i = 0; i < cosines.rows && count <= most; ++i) {
      for (Bits<T> n = 0; n < rows; n += kLanes<T>) {
        const Vec<T> bounds = ScreenBound(Load(row_errors + n), centre_errors[i]);
        const Mask<T> wanted = doubts(Load(&cosines(i, n)), bounds, n) & (lanes + n < rows);
        count += StoreSelected(doubts_ + count, PlaceOfPair(Convert<std::uint32_t>(lanes + n), i),
                               wanted);
      }
    }
    if (count > most) return false;
    for (Index first = 0; first < count; first += kLanes<T>) {
      ComputePairs(doubts_ + first, std::min<Index>(kLanes<T>, count - first), cosines);
    }
    return true;
  }

  // The same for all that may be above their row's bar, or NaN. The others stay at or below it.
  bool LookAgainAbove(const Matrix<T>& cosines, const T* bars) const {
    return LookAgain(cosines, [=](Vec<T> rough, Vec<T> bounds, Index n) MXOP_INLINE_LAMBDA {
      return ~(rough + bounds <= Load(bars + n));
    });
  }

 private:
  // A second look takes about as long as ten pairs in the product, and the screen a third of one.
  static constexpr Index kPairsPerLook = 16;

  // One pair in each lane, which adds its terms in the product's order. A plain dot product would
  // be faster, but would round otherwise: equal centres would no longer tie.
  void ComputePairs(const std::uint32_t* places, Index count, const Matrix<T>& cosines) const {
    const T *rows[kLanes<T>], *centres[kLanes<T>];
    for (Index lane = 0; lane < kLanes<T>; ++lane) {
      const std::uint32_t place = places[std::min(lane, count - 1)];
      rows[lane] = batch_->rows.Row(RowOfPlace(place));
      centres[lane] = weight_.Row(CentreOfPlace(place));
    }
    Vec<T> sums{};
    ForEachVector<T>(weight_.cols, [&](Index k, Index width) MXOP_INLINE_LAMBDA {
      Vec<T> u[kLanes<T>], w[kLanes<T>];
      MXOP_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) u[lane] = Load(rows[lane] + k, width);
      Transpose(u);
      MXOP_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) w[lane] = Load(centres[lane] + k, width);
      Transpose(w);
      MXOP_UNROLL
      for (int step = 0; step < kLanes<T>; ++step) sums += w[step] * u[step];
    });
    for (Index lane = 0; lane < count; ++lane) {
      const Index i = CentreOfPlace(places[lane]);
      cosines(i, RowOfPlace(places[lane])) = inverse_lengths_[i] * sums[lane];
    }
  }

  StoredRows stored_;
  WideRows<T> window_;
  RoundedGemm<T> gemm_;
  T* inverse_lengths_;
  std::optional<Screen> screen_;
  std::uint32_t* doubts_ = nullptr;
  const BatchDirections<T>* batch_ = nullptr;
  Matrix<T> weight_{};
  Lookahead next_{};
};

}  // namespace mxop::MXOP_TARGET
