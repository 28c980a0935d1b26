#include "operator/margin_softmax_loss/chunks_cuda.h"

namespace mxop::cuda {
namespace {

template <class T>
struct Scratch {
  Scratch(Arena& arena, const MarginSoftmaxInputs& job, const Device& device)
      : targets(TakeTargets(arena, job)),
        directions(TakeRows<T>(arena, PaddedBatch(job.data.rows), job.data.cols)),
        factors(arena, directions.rows),
        direction_grads(TakeRows<T>(arena, job.data.rows, directions.cols)),
        cosine_grads(TakeRows<T>(arena, ChunkCentres<T>(job), directions.rows)),
        weight(TakeWideRows<T>(arena, job.weight, cosine_grads.rows)),
        weight_grad(TakeWideRows<T>(arena, job.weight, cosine_grads.rows)),
        round_directions(arena, device, job.options.precision, directions.rows, directions.cols),
        round_weight(arena, device, job.options.precision, cosine_grads.rows, directions.cols),
        round_grads(arena, device, job.options.precision, cosine_grads.rows, job.data.rows) {}

  Targets targets;
  Matrix<T> directions;
  RowFactors<T> factors;
  Matrix<T> direction_grads;  // sum_j g_j v_j.
  Matrix<T> cosine_grads;     // g / |w| for one chunk.
  Matrix<T> weight, weight_grad;
  Rounder<T> round_directions, round_weight, round_grads;
};

// Some of the weight's rows, in T.
template <class T>
struct Chunk {
  Index first;
  Matrix<T> weight, weight_grad;
  bool add;  // Whether weight_grad holds something to add to.
};

template <class T>
void StartRows(const MarginSoftmaxBackward<gpu, T>& job, const Scratch<T>& scratch,
               const Device& device) {
  ForEach<Warp>(device, scratch.directions.rows, [=] __device__(Warp warp, Index n) {
    const bool counts = job.Counts(n);
    PutDirection(warp, scratch.directions.Row(n), job.data, n, counts,
                 counts ? job.Summary(n).inverse_length : 0);
    if (warp.rank() == 0) job.StartRow(n, scratch.factors);
  });
}

// A warp takes one centre. It also starts that centre's gradient with its radial part, to which
// cuBLAS then adds. `products` may be scratch.cosine_grads itself.
template <bool kHasRule, bool kDraws, class T>
void DifferentiateChunk(const MarginSoftmaxBackward<gpu, T>& job, const Matrix<T>& products,
                        const Chunk<T>& chunk, const Scratch<T>& scratch, const Device& device) {
  const T scale = job.options.scale, hidden = kHidden<T>, filter_above = job.options.filter_above();
  const T smoothing_floor = job.options.smoothing_floor();
  ForEach<Warp>(device, products.rows, [=] __device__(Warp warp, Index i) {
    const Index centre = chunk.first + i;
    const T inverse_length = job.inverse_lengths.dptr_[centre];
    const std::uint32_t centre_key = kDraws ? job.Keys().OfCentre(centre) : 0;
    T radial = 0;
    SpreadPacks<T>(warp, products.cols, [&](Index first, Index) {
      const RowFactors<T>& rows = scratch.factors;
      const Pack<T> factor = Load(rows.others + first), uniform = Load(rows.uniform + first);
      const Pack<T> top = Load(rows.top_cosine + first);
      const Pack<T> hard_above = kHasRule ? Load(rows.hard_above + first) : Pack<T>{};
      const Pack<T> hard_shift = kHasRule ? Load(rows.hard_shift + first) : Pack<T>{};
      Pack<T> pack = Load(products.Row(i) + first);
      for (int s = 0; s < Pack<T>::kSize; ++s) {
        // An ignored row may hold anything, NaN included.
        const bool counts =
            (factor[s] != 0 || uniform[s] != 0) && pack[s] != hidden &&
            !IsCentreOf(centre, scratch.targets[first + s], job.options.sub_centers);
        const T cosine = counts ? pack[s] * inverse_length : 0;
        const NegativeRule<T> rule{filter_above, hard_above[s], hard_shift[s]};
        const T value = kHasRule ? rule.Value(cosine) : cosine;
        const T slope = kHasRule ? rule.Slope(cosine) : 1;
        T term = std::exp((value - top[s]) * scale), smoothing = 1;
        if (kDraws) {
          const T u = static_cast<T>(Ticket(rows.key[first + s], centre_key)) * T{kTicketUnit};
          term = Drawn(term, rows.floor[first + s], u);
          smoothing = Drawn(smoothing, smoothing_floor, u);
        }
        const T grad = counts ? slope * (factor[s] * term + uniform[s] * smoothing) : 0;
        radial += grad * cosine;
        pack[s] = grad * inverse_length;
      }
      Store(scratch.cosine_grads.Row(i) + first, pack);
    });
    if (!job.weight_grad.wanted()) return;
    // Two factors, since their product can leave T's range where the result does not.
    const T amount = -Sum(warp, radial) * inverse_length;
    PutMapped(warp, chunk.weight_grad.Row(i), chunk.weight.Row(i), chunk.weight.cols, chunk.add,
              [=](T w) { return amount * (w * inverse_length); });
  });
}

template <class T>
void FinishWeightGrad(const MarginSoftmaxBackward<gpu, T>& job, const Chunk<T>& chunk,
                      const Scratch<T>& scratch, const Device& device) {
  scratch.targets.ForEachRowByClass(device, [=] __device__(Warp warp, Index n) {
    const RowSummary& row = job.Summary(n);
    const Index i = job.TargetRow(scratch.targets[n], row.target) - chunk.first;
    if (i < 0 || i >= chunk.weight.rows) return;
    const double factor = scratch.factors.target[n] * row.target.inverse_length;
    Spread(warp, 0, job.data.cols, [&](Index k) {
      const double across = job.data.template Get<T>(n, k) * row.inverse_length -
                            row.target.cosine * (chunk.weight(i, k) * row.target.inverse_length);
      chunk.weight_grad(i, k) += factor * across;
    });
  });
  if (!job.weight_grad.is_narrow()) return;
  const Index dim = chunk.weight.cols;
  ForEach<Thread>(device, chunk.weight.rows * dim, [=] __device__(Thread, Index i) {
    job.weight_grad.Put(chunk.first + i / dim, i % dim, chunk.weight_grad.data[i]);
  });
}

template <class T>
void FinishDataGrad(const MarginSoftmaxBackward<gpu, T>& job, const Scratch<T>& scratch,
                    const Device& device) {
  ForEach<Warp>(device, job.data.rows, [=] __device__(Warp warp, Index n) {
    const Index target = scratch.targets[n], dim = job.data.cols;
    if (!job.Counts(n))
      return Spread(warp, 0, dim, [&](Index k) { job.data_grad.Put(n, k, T{0}); });
    const RowSummary& row = job.Summary(n);
    const T *sum = scratch.direction_grads.Row(n), *direction = scratch.directions.Row(n);
    const T radial = Dot(warp, sum, direction, dim);
    const Index w = job.TargetRow(target, row.target);
    Spread(warp, 0, dim, [&](Index k) {
      double grad = sum[k] - radial * direction[k];
      if (target != kIgnored) {
        grad += scratch.factors.target[n] *
                (job.weight.template Get<T>(w, k) * row.target.inverse_length -
                 row.target.cosine * (job.data.template Get<T>(n, k) * row.inverse_length));
      }
      job.data_grad.Put(n, k, static_cast<T>(grad * row.inverse_length));
    });
  });
}

template <class T>
Chunk<T> ReadChunk(const MarginSoftmaxBackward<gpu, T>& job, Index first, const Scratch<T>& scratch,
                   const Device& device) {
  const Index count = std::min(scratch.cosine_grads.rows, job.weight.rows - first);
  const Matrix<T> weight = ReadRows(device, job.weight, first, count, scratch.weight);
  if (!job.weight_grad.wanted()) return {first, weight, {}, false};
  if (job.weight_grad.is_narrow())
    return {first, weight, scratch.weight_grad.Rows(0, count), false};
  return {first, weight, job.weight_grad.template As<T>().Rows(first, count),
          job.weight_grad.adds()};
}

template <class T>
void Run(const MarginSoftmaxBackward<gpu, T>& job, const Device& device) {
  const Index batch = job.data.rows;
  const Scratch<T> scratch =
      CarveWorkspace(device, [&](Arena& arena) { return Scratch<T>(arena, job, device); });
  ReadTargets(device, scratch.targets, job);
  RequireValid(device, scratch.targets, job);
  const Matrix<T> kept = KeptProducts<T>(
      job.kept_cosines.dptr_, job.KeptCentres(Fetch(device, job.kept_centres.dptr_)), batch);
  const bool draws =
      job.seed && static_cast<Pairs>(Fetch(device, job.kept_centres.dptr_ + 1)) == Pairs::kDrawn;

  StartRows(job, scratch, device);
  if (!job.data_grad.wanted() && !job.weight_grad.wanted()) return;
  if (job.weight_grad.wanted()) scratch.targets.GroupByClass(device);
  if (job.weight.rows == 0) Fill(device, scratch.direction_grads, T{0});
  const Factor<T> directions = scratch.round_directions(device, scratch.directions);
  for (Index first = 0; first < job.weight.rows; first += scratch.cosine_grads.rows) {
    const Chunk<T> chunk = ReadChunk(job, first, scratch, device);
    const Factor<T> weight = scratch.round_weight(device, chunk.weight);
    const Index count = chunk.weight.rows;
    const bool is_kept = first + count <= kept.rows;
    const Matrix<T> products =
        is_kept ? kept.Rows(first, count) : scratch.cosine_grads.Rows(0, count);
    if (!is_kept) {
      Gemm(device, weight, directions.Transposed(), products);
      HideFartherCentres(device, products, job.inverse_lengths.dptr_ + first,
                         job.options.sub_centers);
    }
    const auto differentiate = draws ? DifferentiateChunk<true, true, T>
                               : job.options.has_negative_rule()
                                   ? DifferentiateChunk<true, false, T>
                                   : DifferentiateChunk<false, false, T>;
    differentiate(job, products, chunk, scratch, device);
    const Factor<T> grads =
        scratch.round_grads(device, scratch.cosine_grads.Block(0, 0, count, batch));
    if (job.data_grad.wanted()) {
      Gemm(device, grads.Transposed(), weight, scratch.direction_grads,
           Update<T>::AddIf(first > 0));
    }
    if (job.weight_grad.wanted()) {
      Gemm(device, grads, directions.FirstRows(batch), chunk.weight_grad, Update<T>::Add());
      FinishWeightGrad(job, chunk, scratch, device);
    }
  }
  if (job.data_grad.wanted()) FinishDataGrad(job, scratch, device);
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(MarginSoftmaxBackward)
