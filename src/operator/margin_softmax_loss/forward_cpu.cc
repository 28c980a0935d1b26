#include "operator/margin_softmax_loss/sampled_gradient/lister_cpu.h"
#include "operator/margin_softmax_loss/tally_cpu.h"
#include "operator/margin_softmax_loss/target_angle_cpu.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class T>
struct BlockScratch {
  Matrix<T> cosines;  // For a block that is not kept.
  T* inverse_lengths;
  WideRows<T> weight;
  RoundedGemm<T> gemm;
};

template <class T>
struct Scratch {
  RowSummary* rows;
  T *hard_above, *hard_shift;  // Those of `rows`, to load in vectors.
  Matrix<T> directions;
  T* packed_directions;
  std::vector<RowScratch<T>> row_threads;
  std::vector<BlockScratch<T>> block_threads;
  std::vector<Tally<T>> tallies;
  typename Lister<T>::Scratch lister;
};

template <class T>
class Forward {
 public:
  Forward(const MarginSoftmaxForward<cpu, T>& job, const Device& device)
      : job_(job),
        batch_(job.data.rows),
        dim_(job.data.cols),
        sub_centers_(job.options.sub_centers),
        wants_pred_(job.options.return_pred && job.pred.request != Request::kSkip),
        lists_(job.draws && job.kept_cosines.wanted() && job.CanListPairs()),
        kept_(KeptCosines<T>(job.kept_cosines.data(), lists_ ? 0 : job.KeptCentres(), batch_)),
        targets_(ReadTargets(job)),
        blocks_(BlocksOfCentres<T>(job, device)),
        scratch_(CarveWorkspace(device, [&](Arena& arena) { return Layout(arena, device); })),
        rules_(job.options, scratch_.hard_above, scratch_.hard_shift) {}

  void Run() {
    ParallelFor(scratch_.row_threads.size(), batch_,
                [&](Index n, int thread) { StartRow(n, scratch_.row_threads[thread]); });
    for (Index n = batch_; n < scratch_.directions.rows; ++n) {
      Fill(scratch_.directions.Rows(n, 1), T{0});
      scratch_.hard_above[n] = scratch_.hard_shift[n] = 0;
    }
    directions_ = scratch_.block_threads[0].gemm.Pack(scratch_.directions.Transposed(),
                                                      scratch_.packed_directions);
    if (lists_) lister_.emplace(job_, blocks_, rules_, scratch_.tallies, scratch_.lister);
    job_.options.has_negative_rule() ? RunBlocks<true>() : RunBlocks<false>();
    for (Index n = 0; n < batch_; ++n) FinishRow(n);
    if (job_.reduces()) Reduce();
    const bool has_list = lister_ && !lister_->has_overflowed();
    job_.PutKept(kept_.rows, has_list ? Pairs::kListed : job_.draws ? Pairs::kDrawn : Pairs::kAll);
  }

 private:
  Scratch<T> Layout(Arena& arena, const Device& device) const {
    const Index padded = VectorBatch<T>(batch_), block = blocks_.largest();
    return {
        arena.Take<RowSummary>(batch_),
        arena.Take<T>(padded),
        arena.Take<T>(padded),
        arena.TakeMatrix<T>(padded, dim_),
        arena.Take<T>(PackedSize<T>(dim_, padded)),
        TakeRowScratch<T>(arena, job_, device),
        ForEachThread(arena, blocks_.threads(),
                      [&](Arena& own) {
                        return BlockScratch<T>{
                            own.TakeMatrix<T>(block, padded),
                            own.Take<T>(block),
                            {own, job_.weight, block},
                            {own, job_.options.precision, device.isa, block, dim_}};
                      }),
        ForEachThread(arena, blocks_.threads(), [&](Arena& own) { return Tally<T>(own, padded); }),
        {arena, blocks_, lists_ ? padded : 0}};
  }

  void StartRow(Index n, const RowScratch<T>& own) const {
    const T* x = own.data.ReadRow(n);
    RowSummary& row = scratch_.rows[n] = job_.StartRow(n, ExactInverseLength(x, dim_));
    PutScaled<T>(scratch_.directions.Row(n), x, row.inverse_length, dim_);
    MeasureTarget(job_, x, own.weight, targets_[n], row);
    scratch_.hard_above[n] = row.hard_above;
    scratch_.hard_shift[n] = row.hard_shift;
  }

  template <bool kHasRule>
  void RunBlocks() {
    for (const Tally<T>& tally : scratch_.tallies) tally.Reset();
    std::vector<Index> next_blocks(blocks_.threads());
    std::iota(next_blocks.begin(), next_blocks.end(), 0);
    do {
      Parallel(blocks_.threads(), [&](int thread) {
        [[maybe_unused]] const FlushDenormals flush;
        for (Index& next = next_blocks[thread]; next < blocks_.count();) {
          const Index block = std::exchange(next, next + blocks_.threads());
          const Matrix<T> cosines = MakeBlock(blocks_[block], blocks_[next], thread);
          scratch_.tallies[thread].template AddOthers<kHasRule>(cosines, rules_,
                                                                job_.options.scale);
          if (lister_ && !lister_->template AddBlock<kHasRule>(thread, block, cosines)) break;
        }
      });
    } while (lister_ && lister_->template MakeRoom<kHasRule>());
  }

  // Returns the cosines of the other classes.
  Matrix<T> MakeBlock(Range centres, Range next, int thread) const {
    const BlockScratch<T>& own = scratch_.block_threads[thread];
    const Matrix<T> weight = own.weight.Read(centres);
    const Matrix<T> cosines =
        centres.end <= kept_.rows ? RowsOf(kept_, centres) : own.cosines.Rows(0, centres.size());
    own.gemm.Multiply(weight, directions_, cosines, {}, {MemoryOf<T>(job_.weight, next)});
    MeasureCentres(weight, own.inverse_lengths);
    for (Index i = 0; i < weight.rows; ++i) {
      job_.inverse_lengths.Put(centres.begin + i, own.inverse_lengths[i]);
    }
    MakeCosines(cosines, own.inverse_lengths, sub_centers_);
    if (wants_pred_) scratch_.tallies[thread].AddBest(cosines, centres.begin);
    HideTargets(cosines, centres, targets_, sub_centers_);
    return cosines;
  }

  void Reduce() const {
    double total = 0;
    Index counted = 0;
    for (Index n = 0; n < batch_; ++n) {
      total += RowLoss(scratch_.rows[n], job_.options);
      counted += job_.Counts(n);
    }
    job_.PutReduced(total, counted);
  }

  // The prediction is the lowest centre with the highest cosine, or none if a cosine was NaN.
  void FinishRow(Index n) const {
    RowSummary& row = scratch_.rows[n];
    Index best_centre = -1;
    for (const Tally<T>& tally : scratch_.tallies) {
      row.others.Merge(tally.OthersOfRow(n), job_.options.scale);
      const double cosine = tally.BestCosine(n);
      const Index centre = tally.BestCentre(n);
      if (std::isnan(cosine) || cosine > row.best_cosine ||
          (cosine == row.best_cosine && centre < best_centre)) {
        row.best_cosine = cosine, best_centre = centre;
      }
    }
    job_.PutRow(n, row, std::isnan(row.best_cosine) ? -1 : best_centre);
  }

  const MarginSoftmaxForward<cpu, T>& job_;
  const Index batch_, dim_, sub_centers_;
  const bool wants_pred_, lists_;
  const Matrix<T> kept_;
  const std::vector<Index> targets_;
  const ClassBlocks blocks_;
  const Scratch<T> scratch_;
  const RowRules<T> rules_;
  Panels<T> directions_{};
  std::optional<Lister<T>> lister_;
};

template <class T>
void Run(const MarginSoftmaxForward<cpu, T>& job, const Device& device) {
  // At once, so that a backward pass fails too if it runs after the error of a bad label is caught.
  for (Index n = 0; job.row_summaries.wanted() && n < job.data.rows; ++n) {
    reinterpret_cast<RowSummary*>(job.row_summaries.data())[n].label = job.label[n];
  }
  Forward<T>(job, device).Run();
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(MarginSoftmaxForward)
