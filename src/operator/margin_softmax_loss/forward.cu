#include "operator/margin_softmax_loss/chunks_cuda.h"
#include "operator/margin_softmax_loss/target_angle_cuda.h"

namespace mxop::cuda {
namespace {

// One sample's findings among one slice of the centres: every so-many-th of each chunk.
template <class T>
struct Tally {
  OtherClasses others;
  T best_cosine = kBelowAllCosines;  // This includes the target. NaN once a cosine was NaN.
  int best_centre = -1;
};

template <class T>
struct Scratch {
  Scratch(Arena& arena, const MarginSoftmaxInputs& job, const Device& device)
      : targets(TakeTargets(arena, job)),
        rows(arena.Take<RowSummary>(job.data.rows)),
        directions(TakeRows<T>(arena, PaddedBatch(job.data.rows), job.data.cols)),
        products(TakeRows<T>(arena, ChunkCentres<T>(job), directions.rows)),
        inverse_lengths(arena.Take<T>(products.rows)),
        weight(TakeWideRows<T>(arena, job.weight, products.rows)),
        tallies(TakeRows<Tally<T>>(arena, SliceCount(job.data.rows, products.rows), job.data.rows)),
        round_directions(arena, device, job.options.precision, directions.rows, directions.cols),
        round_weight(arena, device, job.options.precision, products.rows, directions.cols) {}

  // Enough slices to fill a device with threads, while each still reads several centres.
  static Index SliceCount(Index batch, Index chunk_centres) {
    constexpr Index kEnoughTallies = 1 << 19, kCentresPerThread = 16;
    return std::max<Index>(
        1, std::min(kEnoughTallies / std::max<Index>(batch, 1), chunk_centres / kCentresPerThread));
  }

  Targets targets;
  RowSummary* rows;
  Matrix<T> directions, products;
  T* inverse_lengths;  // For one chunk.
  Matrix<T> weight;
  Matrix<Tally<T>> tallies;
  Rounder<T> round_directions, round_weight;
};

template <class T>
void StartRows(const MarginSoftmaxForward<gpu, T>& job, const Scratch<T>& scratch,
               const Device& device) {
  ForEach<Warp>(device, scratch.directions.rows, [=] __device__(Warp warp, Index n) {
    const bool exists = n < job.data.rows;
    RowSummary row;
    if (exists) row = job.StartRow(n, ExactInverseLength<T>(warp, job.data, n));
    PutDirection(warp, scratch.directions.Row(n), job.data, n, exists, row.inverse_length);
    if (!exists) return;
    MeasureTarget<T>(warp, job, n, scratch.targets[n], row);
    if (warp.rank() == 0) scratch.rows[n] = row;
  });
  Fill(device, scratch.tallies, Tally<T>{});
}

// A thread takes one pack of samples through one slice, with a running maximum: a cosine above it
// rescales the sum, and any other adds to it. Either way that is one exponential.
template <class T, bool kHasRule>
void TallyChunk(const Matrix<T>& products, Index first_centre, const MarginSoftmaxOptions& options,
                const Scratch<T>& scratch, const Device& device) {
  const double scale = options.scale;
  const Index sub_centers = options.sub_centers;
  const T filter_above = options.filter_above();
  constexpr int kPack = Pack<T>::kSize;
  const Index batch = scratch.tallies.cols, slices = scratch.tallies.rows,
              packs = CeilDiv(batch, kPack);
  const T hidden = kHidden<T>;
  ForEach<Thread>(device, slices * packs, [=] __device__(Thread, Index item) {
    const Index slice = item / packs, first = item % packs * kPack;
    T top[kPack], exp_sum[kPack], cosine_sum[kPack], best_cosine[kPack];
    int best_centre[kPack], target[kPack];
    NegativeRule<T> rule[kPack];
    for (int s = 0; s < kPack; ++s) {
      const bool exists = first + s < batch;
      const Tally<T> tally = exists ? scratch.tallies(slice, first + s) : Tally<T>{};
      top[s] = kBelowAllCosines, exp_sum[s] = cosine_sum[s] = 0;
      best_cosine[s] = tally.best_cosine, best_centre[s] = tally.best_centre;
      target[s] = static_cast<int>(exists ? scratch.targets[first + s] : kIgnored);
      const RowSummary& row = scratch.rows[exists ? first + s : first];
      if (kHasRule) rule[s] = {filter_above, T(row.hard_above), T(row.hard_shift)};
    }
    for (Index i = slice; i < products.rows; i += slices) {
      const Pack<T> pack = Load(products.Row(i) + first);
      const Index centre = first_centre + i;
      for (int s = 0; s < kPack; ++s) {
        if (pack[s] == hidden) continue;
        const T cosine = pack[s] * scratch.inverse_lengths[i];
        if (cosine > best_cosine[s] || cosine != cosine) {
          best_cosine[s] = cosine, best_centre[s] = static_cast<int>(centre);
        }
        if (IsCentreOf(centre, target[s], sub_centers)) continue;
        const T value = kHasRule ? rule[s].Value(cosine) : cosine;
        const T ratio = std::exp(-static_cast<T>(scale) * std::fabs(value - top[s]));
        exp_sum[s] = value > top[s] ? exp_sum[s] * ratio + 1 : exp_sum[s] + ratio;
        top[s] = value > top[s] ? value : top[s];
        cosine_sum[s] += value;
      }
    }
    for (int s = 0; s < kPack; ++s) {
      if (first + s >= batch) continue;
      Tally<T>& tally = scratch.tallies(slice, first + s);
      tally.others.Merge({top[s], exp_sum[s], cosine_sum[s]}, scale);
      tally.best_cosine = best_cosine[s], tally.best_centre = best_centre[s];
    }
  });
}

// Returns the lowest centre with the highest cosine, or -1 if a cosine was NaN.
template <class T>
__device__ Index FindBest(Warp warp, const Matrix<Tally<T>>& tallies, Index n, RowSummary& row) {
  T best = kBelowAllCosines;
  Spread(warp, 0, tallies.rows, [&](Index slice) {
    const T cosine = tallies(slice, n).best_cosine;
    best = std::fmax(best, cosine != cosine ? T{INFINITY} : cosine);
  });
  best = Max(warp, best);
  Index lowest = kNoIndex;
  Spread(warp, 0, tallies.rows, [&](Index slice) {
    if (tallies(slice, n).best_cosine == best)
      lowest = std::min<Index>(lowest, tallies(slice, n).best_centre);
  });
  lowest = Min(warp, lowest);
  row.best_cosine = lowest == kNoIndex ? NAN : best;
  return lowest == kNoIndex ? -1 : lowest;
}

template <class T>
void FinishRows(const MarginSoftmaxForward<gpu, T>& job, const Scratch<T>& scratch,
                const Device& device) {
  ForEach<Warp>(device, job.data.rows, [=] __device__(Warp warp, Index n) {
    const double scale = job.options.scale;
    RowSummary row = scratch.rows[n];
    OtherClasses& others = row.others;
    Spread(warp, 0, scratch.tallies.rows,
           [&](Index slice) { others.Merge(scratch.tallies(slice, n).others, scale); });
    others.Merge({Max(warp, others.top_cosine)}, scale);  // Gives all lanes one reference.
    others.exp_sum = Sum(warp, others.exp_sum);
    others.cosine_sum = Sum(warp, others.cosine_sum);
    const Index best = job.options.return_pred ? FindBest(warp, scratch.tallies, n, row) : -1;
    warp.Sync();  // Every lane has read the row that the first one now replaces.
    if (warp.rank() == 0) job.PutRow(n, scratch.rows[n] = row, best);
  });
}

template <class T>
void Reduce(const MarginSoftmaxForward<gpu, T>& job, const RowSummary* rows, const Device& device) {
  ForEach<Block>(device, 1, [=] __device__(Block block, Index) {
    double total = 0;
    Index counted = 0;
    Spread(block, 0, job.data.rows, [&](Index n) {
      total += RowLoss(rows[n], job.options);
      counted += job.Counts(n);
    });
    total = Sum(block, total);
    counted = Sum(block, counted);
    if (block.rank() == 0) job.PutReduced(total, counted);
  });
}

template <class T>
void Run(const MarginSoftmaxForward<gpu, T>& job, const Device& device) {
  const Index sub_centers = job.options.sub_centers;
  const Matrix<T> kept = KeptProducts<T>(job.kept_cosines.data(), job.KeptCentres(), job.data.rows);
  const Scratch<T> scratch =
      CarveWorkspace(device, [&](Arena& arena) { return Scratch<T>(arena, job, device); });

  ReadTargets(device, scratch.targets, job);
  StartRows(job, scratch, device);
  const Factor<T> directions = scratch.round_directions(device, scratch.directions);
  for (Index first = 0; first < job.weight.rows; first += scratch.products.rows) {
    const Index count = std::min(scratch.products.rows, job.weight.rows - first);
    const Matrix<T> weight = ReadRows(device, job.weight, first, count, scratch.weight);
    const Matrix<T> products =
        first + count <= kept.rows ? kept.Rows(first, count) : scratch.products.Rows(0, count);
    MeasureCentres(weight, first, job.inverse_lengths, scratch.inverse_lengths, device);
    Gemm(device, scratch.round_weight(device, weight), directions.Transposed(), products);
    HideFartherCentres(device, products, scratch.inverse_lengths, sub_centers);
    const auto tally = job.options.has_negative_rule() ? TallyChunk<T, true> : TallyChunk<T, false>;
    tally(products, first, job.options, scratch, device);
  }
  FinishRows(job, scratch, device);
  if (job.reduces()) Reduce(job, scratch.rows, device);
  ForEach<Thread>(device, 1, [=] __device__(Thread, Index) {
    job.PutKept(kept.rows, job.draws ? Pairs::kDrawn : Pairs::kAll);
  });
  RequireValid(device, scratch.targets, job);
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(MarginSoftmaxForward)
