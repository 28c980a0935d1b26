#include "operator/margin_softmax_loss/tally_cuda.h"
#include "operator/margin_softmax_loss/target_angle_cuda.h"

namespace mxop::cuda {
namespace {

template <class T>
struct Scratch {
  Scratch(Arena& arena, const MarginSoftmaxForward<gpu, T>& job, Rounding rounding)
      : targets(arena, job.data.rows, 0),
        label_check(arena),
        rows(arena.Take<RowSummary>(job.data.rows)),
        walk(arena, job, rounding,
             KeptProducts<T>(job, job.kept_cosines.tensor, job.kept_cosines.wanted())),
        tallies(arena, job.data.rows, walk.chunks.largest()) {}

  Targets targets;
  LabelCheck label_check;
  RowSummary* rows;
  ForwardWalk<T> walk;
  Tallies<T> tallies;
};

template <class T>
void StartRows(const MarginSoftmaxForward<gpu, T>& job, const Scratch<T>& scratch,
               const Device& device) {
  ForEach<Warp>(device, PaddedBatch(job.data.rows), [=] __device__(Warp warp, Index n) {
    const bool exists = n < job.data.rows;
    RowSummary row;
    if (exists) row = job.StartRow(n, ExactInverseLength<T>(warp, job.data, n));
    scratch.walk.operands.PutDirection(warp, n, exists, row.inverse_length);
    if (!exists) return;
    MeasureTarget<T>(warp, job, n, job.TargetOf(n), row);
    if (warp.rank() != 0) return;
    scratch.rows[n] = row;
    scratch.targets.Note(n, job.TargetOf(n));
  });
}

template <class T>
void FinishRows(const MarginSoftmaxForward<gpu, T>& job, const Scratch<T>& scratch,
                const Device& device) {
  ForEach<Warp>(device, job.data.rows + 1, [=] __device__(Warp warp, Index n) {
    if (n == job.data.rows) {
      if (warp.rank() != 0) return;
      return job.PutKept(scratch.walk.kept.rows, job.draws ? Pairs::kDrawn : Pairs::kAll);
    }
    const Tally<T> total = scratch.tallies.Total(warp, n, job.options.scale);
    if (warp.rank() != 0) return;
    RowSummary& row = scratch.rows[n];
    row.others = {total.others.top_cosine, total.others.exp_sum, total.others.cosine_sum};
    const bool met_nan = total.best.cosine == T{INFINITY};
    if (job.options.return_pred) row.best_cosine = met_nan ? NAN : total.best.cosine;
    job.PutRow(n, row, met_nan ? -1 : total.best.index);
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

void RequireValidLabels(const MarginSoftmaxInputs& job, const LabelCheck& check,
                        const Device& device) {
  check.Run(
      device, job.label, job.data.rows, [=] __device__(double label) { return job.IsBad(label); },
      [&](double label, Index row) { job.FailBadLabel(label, row); });
}

template <class T>
void Run(const MarginSoftmaxForward<gpu, T>& job, const Device& device) {
  const MarginSoftmaxOptions& options = job.options;
  const Rounding rounding(device, options.precision);
  const Scratch<T> scratch =
      CarveWorkspace(device, [&](Arena& arena) { return Scratch<T>(arena, job, rounding); });
  const bool is_plain = !options.has_negative_rule() && !options.return_pred;

  StartRows(job, scratch, device);
  scratch.walk.chunks.ForEach([&](const Chunk& chunk) {
    const Matrix<T> products = scratch.walk.Multiply(device, chunk, job.inverse_lengths);
    (is_plain ? AddChunk<true, T>
              : AddChunk<false, T>)(device, scratch.tallies,
                                    {products, scratch.walk.to_cosine, chunk.first, job.data.rows,
                                     scratch.targets, scratch.rows, static_cast<T>(options.scale),
                                     static_cast<T>(options.filter_above()),
                                     static_cast<unsigned>(options.sub_centers)});
  });
  FinishRows(job, scratch, device);
  if (job.reduces()) Reduce(job, scratch.rows, device);
  // A shard takes any label that is not its own for another shard's.
  if (options.check && !options.is_shard) RequireValidLabels(job, scratch.label_check, device);
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(MarginSoftmaxForward)
