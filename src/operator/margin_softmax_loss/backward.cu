// For each chunk, one kernel turns its products into G, the gradients of those products. cuBLAS
// then sums G W over the centres for the data, and G U over the samples for the weight. A last
// kernel adds the weight's radial part and its targets, and stages the next chunk.
//
// At scale 64, G's elements span far more than float16 does. So each of the two products then gets
// a copy of its own, in which each sum's largest terms are near kLargeTerm: one is scaled sample by
// sample, and the other centre by centre.
#include "kernel/cuda/targets.h"
#include "operator/margin_softmax_loss/chunks_cuda.h"

namespace mxop::cuda {
namespace {

// A power of two below a bound, and ToCosine, each leave a factor below 2. Float16 ends below 2^16.
constexpr float kLargeTerm = 0x1p13f;

template <class T>
struct Scratch {
  using Job = MarginSoftmaxBackward<gpu, T>;

  Scratch(Arena& arena, const Job& job, Rounding rounding)
      : padded(PaddedBatch(job.data.rows)),
        in_place(
            !job.weight_grad.wanted() ||
            !(job.weight_grad.is_narrow() || (job.weight_grad.adds() && rounding.needs_scaling()))),
        kept(KeptProducts<T>(job, job.kept_cosines)),
        chunks(job, kept.rows, (padded + (in_place ? 0 : job.weight.cols)) * sizeof(T),
               Operands<T>::StagedBytes(job, rounding)),
        targets(arena, padded, job.weight_grad.wanted() ? job.classes() : 0),
        factors(arena, padded),
        operands(arena, job, rounding, chunks.largest()),
        grads_for_data(arena, rounding, chunks.largest(), padded),
        grads_for_weight(rounding.needs_scaling()
                             ? Factor<T>(arena, rounding, chunks.largest(), padded)
                             : grads_for_data),
        not_kept(rounding.is_narrow() ? TakeRows<T>(arena, chunks.largest_not_kept(), padded)
                                      : grads_for_data.values),
        data_sums(TakeRows<T>(arena, padded, job.data.cols)),
        weight_sums(in_place ? job.weight_grad.template As<T>()
                             : TakeRows<T>(arena, chunks.largest(), job.weight.cols)),
        sample_scales(arena.Take<T>(padded)),
        centre_sizes(arena.Take<T>(chunks.largest())),
        radial(arena.Take<T>(chunks.largest())) {}

  MXOP_SHARED bool scales() const { return operands.rounding().needs_scaling(); }
  MXOP_SHARED Matrix<T> WeightSums(const Chunk& chunk) const {
    return weight_sums.Rows(in_place ? chunk.first : 0, chunk.count);
  }

  Index padded;
  bool in_place;  // Whether cuBLAS writes into the weight's gradient itself.
  Matrix<T> kept;
  Chunks chunks;
  Targets targets;
  RowFactors<T> factors;
  Operands<T> operands;
  Factor<T> grads_for_data, grads_for_weight;
  Matrix<T> not_kept, data_sums, weight_sums;
  // The first copy of G was multiplied by the one, and the second divided by the other.
  T *sample_scales, *centre_sizes;
  T* radial;  // sum_n g_n c_n, for one chunk.
};

// How many of a chunk's centres there are to stage.
template <class T>
MXOP_SHARED Index ToStage(const Scratch<T>& scratch, const Chunk& chunk) {
  return scratch.operands.stages() ? chunk.count : 0;
}

template <class T>
__device__ void Stage(Warp warp, const MarginSoftmaxBackward<gpu, T>& job,
                      const Scratch<T>& scratch, const Chunk& chunk, Index i) {
  if (i >= ToStage(scratch, chunk)) return;
  scratch.operands.Stage(warp, chunk, i, job.inverse_lengths.dptr_[chunk.first + i]);
}

template <class T>
__device__ bool Draws(const MarginSoftmaxBackward<gpu, T>& job) {
  return job.seed && static_cast<Pairs>(job.kept_centres.dptr_[1]) == Pairs::kDrawn;
}

// No g of the row is larger. A term is at most 1, or its floor if it is drawn.
template <class T>
__device__ T BoundOfGradients(const RowFactors<T>& rows, Index n, T floor, T smoothing_floor) {
  const T slope = rows.hard_above[n] < T{kAboveAllCosines} ? std::fabs(rows.hard_shift[n]) + 2 : 1;
  // The floor is infinite only where there is no gradient.
  const T others = rows.others[n] == 0 ? 0 : std::fabs(rows.others[n]) * std::fmax(floor, T{1});
  return slope * (others + std::fabs(rows.uniform[n]) * std::fmax(smoothing_floor, T{1}));
}

// It also stages the first chunk.
template <class T>
void StartRows(const MarginSoftmaxBackward<gpu, T>& job, const Scratch<T>& scratch,
               const Device& device) {
  const T smoothing_floor = job.options.smoothing_floor();
  scratch.targets.Reset(device);
  const Chunk first = scratch.chunks.First();
  const Index items = std::max(scratch.padded, ToStage(scratch, first));
  ForEach<Warp>(device, items, [=] __device__(Warp warp, Index n) {
    Stage(warp, job, scratch, first, n);
    if (n >= scratch.padded) return;
    const bool counts = job.Counts(n), draws = Draws(job);
    scratch.operands.PutDirection(warp, n, counts, counts ? job.Summary(n).inverse_length : 0);
    if (warp.rank() != 0) return;
    scratch.targets.Note(n, counts ? job.TargetOf(n) : kIgnored);
    job.StartRow(n, scratch.factors);
    if (!draws) scratch.factors.floor[n] = 0;
    const T bound =
        BoundOfGradients(scratch.factors, n, scratch.factors.floor[n], draws ? smoothing_floor : 0);
    scratch.sample_scales[n] = 1 / PowerOfTwoBelow(bound);
  });
}

// The g of one centre, a pack of samples at a time. The plain form has no NegativeRule or draws.
template <bool kPlain, class T>
struct CentreGradients {
  // Adds their products with the cosines to `radial`.
  __device__ Pack<T> At(Index first, T& radial) const {
    constexpr int kPack = Pack<T>::kSize;
    const Pack<T> factor = LoadAligned(rows.others + first),
                  top = LoadAligned(rows.top_cosine + first);
    const Pack<T> uniform = LoadAligned(rows.uniform + first);
    const Pack<int, kPack> target = LoadAligned<int, kPack>(targets + first);
    const Pack<T> hard_above = kPlain ? Pack<T>{} : LoadAligned(rows.hard_above + first);
    const Pack<T> hard_shift = kPlain ? Pack<T>{} : LoadAligned(rows.hard_shift + first);
    Pack<T> pack = Load(products + first);
    MXOP_UNROLL for (int s = 0; s < kPack; ++s) {
      // An ignored row may hold anything, NaN included.
      const bool counts =
          (factor[s] != 0 || uniform[s] != 0) && pack[s] != kHidden<T> && target[s] != own_class;
      const T cosine = counts ? Cosine(pack[s], to_cosine) : 0;
      const NegativeRule<T> rule{filter_above, hard_above[s], hard_shift[s]};
      const T above_top = (kPlain ? cosine : rule.Value(cosine)) - top[s];
      // A product that is made again may differ in its last bits.
      T term = std::exp((above_top > 0 ? 0 : above_top) * scale), smoothing = 1;
      if (!kPlain && draws) {
        const T u = static_cast<T>(Ticket(rows.key[first + s], key)) * T{kTicketUnit};
        term = Drawn(term, rows.floor[first + s], u);
        smoothing = Drawn(smoothing, smoothing_floor, u);
      }
      const T slope = kPlain ? 1 : rule.Slope(cosine);
      pack[s] = counts ? slope * (factor[s] * term + uniform[s] * smoothing) : 0;
      radial += pack[s] * cosine;
    }
    return pack;
  }

  const RowFactors<T>& rows;
  const int* targets;
  const T* products;
  T to_cosine, scale, filter_above, smoothing_floor;
  int own_class;
  bool draws;
  std::uint32_t key;
};

// A warp takes one centre. `products` may be the memory of G itself.
template <bool kPlain, class T>
void Differentiate(const MarginSoftmaxBackward<gpu, T>& job, const Chunk& chunk,
                   const Matrix<T>& products, const Scratch<T>& scratch, const Device& device) {
  const T scale = job.options.scale, filter_above = job.options.filter_above();
  const T smoothing_floor = job.options.smoothing_floor();
  ForEach<Warp>(device, chunk.count, [=] __device__(Warp warp, Index i) {
    const int centre = static_cast<int>(chunk.first + i);
    const T to_cosine = scratch.operands.ToCosine(job.inverse_lengths.dptr_[centre]);
    const bool draws = !kPlain && Draws(job);
    const CentreGradients<kPlain, T> gradients{
        scratch.factors, scratch.targets.data(),
        products.Row(i), to_cosine,
        scale,           filter_above,
        smoothing_floor, centre / static_cast<int>(job.options.sub_centers),
        draws,           draws ? job.Keys().OfCentre(centre) : 0};
    T radial = 0, largest = 0;
    SpreadPacks<T>(warp, products.cols, [&](Index first, Index) {
      Pack<T> grads = gradients.At(first, radial);
      if (scratch.scales()) {
        const Pack<T> sample_scales = LoadAligned(scratch.sample_scales + first);
        for (int s = 0; s < Pack<T>::kSize; ++s) {
          largest = std::fmax(largest, std::fabs(grads[s]));
          grads[s] = grads[s] * sample_scales[s] * kLargeTerm;
        }
      }
      scratch.grads_for_data.Put(i, first, grads * to_cosine);
    });
    radial = Sum(warp, radial);
    if (warp.rank() == 0) scratch.radial[i] = radial;
    if (!scratch.scales() || !job.weight_grad.wanted()) return;
    const T size = PowerOfTwoBelow(Max(warp, largest)), centre_scale = 1 / size;
    if (warp.rank() == 0) scratch.centre_sizes[i] = size;
    SpreadPacks<T>(warp, products.cols, [&](Index first, Index) {
      scratch.grads_for_weight.Put(
          i, first, gradients.At(first, radial) * centre_scale * (kLargeTerm * to_cosine));
    });
  });
}

template <class T>
__device__ void AddTargets(Warp warp, const MarginSoftmaxBackward<gpu, T>& job,
                           const Scratch<T>& scratch, Index centre, Index target, T* sums) {
  scratch.targets.ForEachRowOf(warp, target, [&](Index n) {
    const RowSummary& row = job.Summary(n);
    if (job.TargetRow(target, row.target) != centre) return;
    const double factor = scratch.factors.target[n] * row.target.inverse_length;
    Spread(warp, 0, job.data.cols, [&](Index k) {
      const double v = job.weight.template Get<T>(centre, k) * row.target.inverse_length;
      sums[k] +=
          factor * (job.data.template Get<T>(n, k) * row.inverse_length - row.target.cosine * v);
    });
  });
}

template <class T>
__device__ void FinishWeightGrad(Warp warp, const MarginSoftmaxBackward<gpu, T>& job,
                                 const Scratch<T>& scratch, const Chunk& chunk, Index i) {
  const int centre = static_cast<int>(chunk.first + i);
  const int own_class = centre / static_cast<int>(job.options.sub_centers);
  const bool is_target = scratch.targets.HasRows(own_class);
  // Each factor by itself, since their product can leave T's range where the result does not.
  const T inverse_length = job.inverse_lengths.dptr_[centre];
  const T amount = -scratch.radial[i] * inverse_length;
  const T size = scratch.scales() ? scratch.centre_sizes[i] : 1;
  const T staged_by = scratch.operands.Scale(inverse_length);
  T* const sums = scratch.WeightSums(chunk).Row(i);
  StoredRows weight_grad = job.weight_grad;
  if (scratch.in_place) weight_grad.request = Request::kWrite;  // cuBLAS has done any adding.
  SpreadPacks<T>(warp, job.weight.cols, [&](Index first, Index count) {
    const Pack<T> v = Load<T>(job.weight, centre, first) * inverse_length;
    Pack<T> grad = Load(sums + first, count);
    if (scratch.scales()) grad = grad * T{1 / kLargeTerm} * size * staged_by;
    for (int k = 0; k < Pack<T>::kSize; ++k) grad[k] += amount * v[k];
    is_target ? Store(sums + first, grad, count) : Put(weight_grad, centre, first, grad);
  });
  if (!is_target) return;
  warp.Sync();
  AddTargets(warp, job, scratch, centre, own_class, sums);
  if (scratch.in_place) return;
  Spread(warp, 0, job.weight.cols, [&](Index k) { weight_grad.Put(centre, k, sums[k]); });
}

template <class T>
void FinishChunk(const MarginSoftmaxBackward<gpu, T>& job, const Chunk& chunk,
                 const Scratch<T>& scratch, const Device& device) {
  const Chunk next = scratch.chunks.After(chunk);
  const Index to_finish = job.weight_grad.wanted() ? chunk.count : 0;
  ForEach<Warp>(device, std::max(to_finish, ToStage(scratch, next)),
                [=] __device__(Warp warp, Index i) {
                  if (i < to_finish) FinishWeightGrad(warp, job, scratch, chunk, i);
                  Stage(warp, job, scratch, next, i);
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
    const auto u = [&](Index k) { return job.data.template Get<T>(n, k) * row.inverse_length; };
    const T* sum = scratch.data_sums.Row(n);
    const double unit = scratch.scales() ? 1.0 / kLargeTerm / scratch.sample_scales[n] : 1;
    double radial = 0;
    Spread(warp, 0, dim, [&](Index k) { radial += sum[k] * u(k); });
    radial = Sum(warp, radial);
    const Index w = job.TargetRow(target, row.target);
    Spread(warp, 0, dim, [&](Index k) {
      double grad = unit * (sum[k] - radial * u(k));
      if (target != kIgnored) {
        const double v = job.weight.template Get<T>(w, k) * row.target.inverse_length;
        grad += scratch.factors.target[n] * (v - row.target.cosine * u(k));
      }
      job.data_grad.Put(n, k, static_cast<T>(grad * row.inverse_length));
    });
  });
}

template <class T>
Matrix<T> ProductsOf(const MarginSoftmaxBackward<gpu, T>& job, const Chunk& chunk,
                     const Scratch<T>& scratch, const Device& device) {
  if (chunk.is_kept) return scratch.kept.Rows(chunk.first, chunk.count);
  const Matrix<T> products = scratch.not_kept.Rows(0, chunk.count);
  scratch.operands.Multiply(device, chunk, job.inverse_lengths.dptr_ + chunk.first, products);
  return products;
}

template <class T>
void Run(const MarginSoftmaxBackward<gpu, T>& job, const Device& device) {
  const Rounding rounding(device, job.options.precision);
  const Scratch<T> scratch =
      CarveWorkspace(device, [&](Arena& arena) { return Scratch<T>(arena, job, rounding); });
  const bool is_plain = !job.options.has_negative_rule() && !job.seed;

  StartRows(job, scratch, device);
  if (!job.data_grad.wanted() && !job.weight_grad.wanted()) return;
  if (job.weight.rows == 0) Fill(device, scratch.data_sums, T{0});
  scratch.chunks.ForEach([&](const Chunk& chunk) {
    (is_plain ? Differentiate<true, T>
              : Differentiate<false, T>)(job, chunk, ProductsOf(job, chunk, scratch, device),
                                         scratch, device);
    // Both products include the batch's padding, which is zero: the tensor cores want the length of
    // each operand's rows aligned, and not only their stride.
    if (job.data_grad.wanted()) {
      Gemm(device, scratch.grads_for_data.Corner(chunk.count, scratch.padded).Transposed(),
           scratch.operands.Weight(chunk), scratch.data_sums, Update<T>::AddIf(chunk.first > 0));
    }
    if (job.weight_grad.wanted()) {
      Gemm(device, scratch.grads_for_weight.Corner(chunk.count, scratch.padded),
           scratch.operands.Directions(scratch.padded), scratch.WeightSums(chunk),
           Update<T>::AddIf(scratch.in_place && job.weight_grad.adds()));
    }
    FinishChunk(job, chunk, scratch, device);
  });
  if (job.data_grad.wanted()) FinishDataGrad(job, scratch, device);
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(MarginSoftmaxBackward)
