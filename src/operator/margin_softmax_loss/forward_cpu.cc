#include "kernel/cpu/copy.h"
#include "operator/margin_softmax_loss/block_cosines_cpu.h"
#include "operator/margin_softmax_loss/sampled_gradient/correction_cpu.h"
#include "operator/margin_softmax_loss/sampled_gradient/lister_cpu.h"
#include "operator/margin_softmax_loss/tally_cpu.h"
#include "operator/margin_softmax_loss/target_angle_cpu.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class T>
struct BlockScratch {
  BlockCosines<T> block;
  Matrix<T> cosines;   // For a block that is not kept.
  Matrix<T> for_pred;  // A copy of rough ones.
};

template <class T>
struct Scratch {
  RowSummary* rows;
  T *hard_above, *hard_shift;  // Those of `rows`, to load in vectors.
  BatchDirections<T> directions;
  std::vector<RowScratch<T>> row_threads;
  std::vector<BlockScratch<T>> block_threads;
  std::vector<Tally<T>> tallies;
  typename Lister<T>::Scratch lister;
  std::optional<Correction> correction;
};

template <class T>
bool ListsPairs(const MarginSoftmaxForward<cpu, T>& job) {
  return job.draws && job.kept_cosines.wanted() && job.CanListPairs();
}

template <class T, bool kScreens>
class Forward {
 public:
  Forward(const MarginSoftmaxForward<cpu, T>& job, const Device& device)
      : job_(job),
        batch_(job.data.rows),
        dim_(job.data.cols),
        sub_centers_(job.options.sub_centers),
        wants_pred_(job.options.return_pred && job.pred.request != Request::kSkip),
        lists_(ListsPairs(job)),
        kept_(KeptCosines<T>(job.kept_cosines.data(), lists_ ? 0 : job.KeptCentres(), batch_)),
        targets_(ReadTargets(job)),
        blocks_(BlocksOfCentres<T>(job, device)),
        scratch_(CarveWorkspace(device, [&](Arena& arena) { return Layout(arena, device); })),
        rules_(job.options, scratch_.hard_above, scratch_.hard_shift) {}

  // Returns false, before it has written a result, if the screen does not suit the arrays.
  bool Run() {
    ParallelFor(scratch_.row_threads.size(), batch_,
                [&](Index n, int thread) { StartRow(n, scratch_.row_threads[thread]); });
    for (Index n = batch_; n < VectorBatch<T>(batch_); ++n) {
      scratch_.hard_above[n] = scratch_.hard_shift[n] = 0;
    }
    scratch_.block_threads[0].block.Prepare(scratch_.directions, batch_);
    if constexpr (kScreens) {
      rough_logits_.emplace(job_);
      const float* errors = scratch_.directions.bytes->errors();
      for (Index n = 0; n < batch_; ++n) {
        if (job_.Counts(n) && !rough_logits_->AreFine(errors[n])) return false;
      }
    }
    if (lists_) lister_.emplace(job_, blocks_, rules_, scratch_.tallies, scratch_.lister, kScreens);
    if (!(job_.options.has_negative_rule() ? SumOthers<true>() : SumOthers<false>())) return false;
    for (Index n = 0; n < batch_; ++n) FinishRow(n);
    if (job_.reduces()) Reduce();
    const bool has_list = lister_ && !lister_->has_overflowed();
    const Pairs listed = kScreens ? Pairs::kWeighed : Pairs::kListed;
    job_.PutKept(kept_.rows, has_list ? listed : job_.draws ? Pairs::kDrawn : Pairs::kAll);
    return true;
  }

 private:
  Scratch<T> Layout(Arena& arena, const Device& device) const {
    const Index padded = VectorBatch<T>(batch_), block = blocks_.largest();
    const BatchDirections<T> directions(arena, padded, dim_, kScreens, device.isa);
    const auto block_scratch = [&](Arena& own) {
      return BlockScratch<T>{{own, job_, directions, block, device.isa},
                             own.TakeMatrix<T>(block, padded),
                             own.TakeMatrix<T>(kScreens && wants_pred_ ? block : 0, padded)};
    };
    Scratch<T> scratch{
        arena.Take<RowSummary>(batch_),
        arena.Take<T>(padded),
        arena.Take<T>(padded),
        directions,
        TakeRowScratch<T>(arena, job_, device),
        ForEachThread(arena, blocks_.threads(), block_scratch),
        ForEachThread(arena, blocks_.threads(), [&](Arena& own) { return Tally<T>(own, padded); }),
        {arena, blocks_, lists_ ? padded : 0},
        std::nullopt};
    if constexpr (kScreens) scratch.correction.emplace(arena, job_, blocks_, directions.rows);
    return scratch;
  }

  void StartRow(Index n, const RowScratch<T>& own) const {
    const T* x = own.data.ReadRow(n);
    RowSummary& row = scratch_.rows[n] = job_.StartRow(n, ExactInverseLength(x, dim_));
    PutScaled<T>(scratch_.directions.rows.Row(n), x, row.inverse_length, dim_);
    MeasureTarget(job_, x, own.weight, targets_[n], row);
    scratch_.hard_above[n] = row.hard_above;
    scratch_.hard_shift[n] = row.hard_shift;
  }

  template <bool kHasRule>
  bool SumOthers() {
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
    for (Index n = 0; n < batch_; ++n) {
      for (const Tally<T>& tally : scratch_.tallies) {
        scratch_.rows[n].others.Merge(tally.OthersOfRow(n), job_.options.scale);
      }
    }
    if constexpr (kScreens) {
      return !lister_->has_overflowed() &&
             scratch_.correction->Run(lister_->template SiftByAllSums<kHasRule>(), rules_,
                                      scratch_.rows);
    }
    return true;
  }

  // Returns the cosines of the other classes.
  Matrix<T> MakeBlock(Range centres, Range next, int thread) {
    BlockScratch<T>& own = scratch_.block_threads[thread];
    const Tally<T>& tally = scratch_.tallies[thread];
    const Matrix<T> cosines =
        centres.end <= kept_.rows ? RowsOf(kept_, centres) : own.cosines.Rows(0, centres.size());
    own.block.Start(scratch_.directions, centres, next);
    bool is_rough = false;
    if constexpr (kScreens) {
      is_rough = Estimate(own.block, cosines);
      if (is_rough && wants_pred_) tally.AddBest(ForPrediction(own, cosines, tally), centres.begin);
    }
    if (!is_rough) own.block.Compute(cosines);
    if (!is_rough && wants_pred_) tally.AddBest(cosines, centres.begin);
    for (Index i = 0; i < centres.size(); ++i) {
      job_.inverse_lengths.Put(centres.begin + i, own.block.inverse_lengths()[i]);
    }
    HideFartherCentres(cosines, sub_centers_);
    HideTargets(cosines, centres, targets_, sub_centers_);
    return cosines;
  }

  // Returns false if the screen does not suit this block. That depends on no other block, so the
  // draws do not depend on the threads.
  bool Estimate(BlockCosines<T>& block, const Matrix<T>& cosines) const {
    const float* errors = block.Round();
    for (Index i = 0; i < cosines.rows; ++i) {
      if (!rough_logits_->AreFine(errors[i])) return false;
    }
    block.Estimate(cosines);
    if (!job_.options.has_negative_rule()) return true;
    // A rule jumps at its thresholds, where a small error would be a large one. But near zero,
    // where most cosines are, the logit of a hard class jumps by less than 1.
    const T scale = job_.options.scale;
    return block.LookAgain(cosines, [scale, rules = rules_](Vec<T> rough, Vec<T> bounds, Index n) {
      const NegativeRule<Vec<T>> rule = rules.Of(AdjacentRows<T>{n});
      const Vec<T> jump = scale * rule.hard_above * (rule.hard_shift + rule.hard_above - 1);
      return (Abs(rough - rule.filter_above) <= bounds) |
             ((Abs(rough - rule.hard_above) <= bounds) & (Abs(jump) > 1));
    });
  }

  // In a copy, since which cosines need a second look depends on the thread's earlier blocks.
  Matrix<T> ForPrediction(BlockScratch<T>& own, const Matrix<T>& rough,
                          const Tally<T>& tally) const {
    const Matrix<T> copy = own.for_pred.Rows(0, rough.rows);
    CopyMatrix(rough, copy);
    if (!own.block.LookAgainAbove(copy, tally.best_cosines())) own.block.Compute(copy);
    return copy;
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
      const double cosine = tally.best_cosines()[n];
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
  Scratch<T> scratch_;
  const RowRules<T> rules_;
  std::optional<RoughLogits> rough_logits_;
  std::optional<Lister<T>> lister_;
};

template <class T>
void Run(const MarginSoftmaxForward<cpu, T>& job, const Device& device) {
  // At once, so that a backward pass fails too if it runs after the error of a bad label is caught.
  for (Index n = 0; job.row_summaries.wanted() && n < job.data.rows; ++n) {
    reinterpret_cast<RowSummary*>(job.row_summaries.data())[n].label = job.label[n];
  }
  if constexpr (std::is_same_v<T, float> && kHasScreen) {
    const bool screens = job.options.precision == Precision::kInt8 && ListsPairs(job) &&
                         job.inverse_lengths.wanted() && job.data.cols <= kWidestScreen;
    if (screens && Forward<T, true>(job, device).Run()) return;
  }
  Forward<T, false>(job, device).Run();
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(MarginSoftmaxForward)
