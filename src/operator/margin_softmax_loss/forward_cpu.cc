#include "kernel/cpu/exp.h"
#include "operator/margin_softmax_loss/class_blocks_cpu.h"
#include "operator/margin_softmax_loss/target_angle_cpu.h"

namespace mxop::MXOP_TARGET {
namespace {

// One thread's findings among its centres so far, for each sample.
template <class T>
struct Tally {
  Tally(Arena& arena, Index batch)
      : batch(batch),
        others(arena.Take<OtherClasses>(batch)),
        top_cosine(arena.Take<T>(batch)),
        best_cosine(arena.Take<T>(batch)),
        best_centre(arena.Take<Bits<T>>(batch)) {}

  void Reset() const {
    std::fill_n(others, batch, OtherClasses{});
    std::fill_n(top_cosine, batch, kBelowAllCosines);
    std::fill_n(best_cosine, batch, kBelowAllCosines);
    std::fill_n(best_centre, batch, -1);
  }

  Index batch;
  OtherClasses* others;
  T* top_cosine;   // That of `others`, in vectors.
  T* best_cosine;  // Unlike top_cosine, this includes the target. NaN once a cosine was NaN.
  Bits<T>* best_centre;
};

template <class T>
void TallyBestCentre(const Matrix<T>& cosines, Index first_centre, const Tally<T>& tally) {
  for (Index n = 0; n < cosines.cols; n += kLanes<T>) {
    Vec<T> best = Load(tally.best_cosine + n);
    Mask<T> best_centre = Load(tally.best_centre + n);
    for (Index i = 0; i < cosines.rows; ++i) {
      const Vec<T> cosine = Load(cosines.Row(i) + n);
      const Mask<T> better = (cosine > best) | (cosine != cosine);
      best = better ? cosine : best;
      best_centre = better ? Splat<Bits<T>>(first_centre + i) : best_centre;
    }
    Store(tally.best_cosine + n, best);
    Store(tally.best_centre + n, best_centre);
  }
}

// A block's sums are short enough for T. The sums over the blocks are kept in double.
template <class T>
void TallyOthers(const Matrix<T>& cosines, double scale, const Tally<T>& tally) {
  const T narrow_scale = scale;
  for (Index n = 0; n < cosines.cols; n += kLanes<T>) {
    Vec<T> top = Load(tally.top_cosine + n), exp_sum{}, cosine_sum{};
    for (Index i = 0; i < cosines.rows; ++i) top = Max(Load(cosines.Row(i) + n), top);
    for (Index i = 0; i < cosines.rows; ++i) {
      const Vec<T> cosine = Load(cosines.Row(i) + n);
      exp_sum += Exp((cosine - top) * narrow_scale);
      cosine_sum += cosine == kHidden<T> ? Vec<T>{} : cosine;
    }
    Store(tally.top_cosine + n, top);
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      OtherClasses& total = tally.others[n + lane];
      if (top[lane] != total.top_cosine) total.Merge({top[lane]}, scale);
      total.exp_sum += exp_sum[lane];
      total.cosine_sum += cosine_sum[lane];
    }
  }
}

template <class T>
struct BlockScratch {
  Tally<T> tally;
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
        kept_(KeptCosines<T>(job.kept_cosines.data(), job.KeptCentres(), batch_)),
        targets_(ReadTargets(job)),
        blocks_(job, device),
        scratch_(CarveWorkspace(device, [&](Arena& arena) { return Layout(arena, device); })) {}

  void Run() {
    ParallelFor(scratch_.row_threads.size(), batch_,
                [&](Index n, int thread) { StartRow(n, scratch_.row_threads[thread]); });
    Fill(scratch_.directions.Rows(batch_, scratch_.directions.rows - batch_), T{0});
    directions_ = scratch_.block_threads[0].gemm.Pack(scratch_.directions.Transposed(),
                                                      scratch_.packed_directions);
    Parallel(blocks_.threads(), [&](int thread) {
      [[maybe_unused]] const FlushDenormals flush;
      const BlockScratch<T>& own = scratch_.block_threads[thread];
      own.tally.Reset();
      blocks_.ForEach(thread, [&](Range centres, Range next) { RunBlock(centres, next, own); });
    });
    for (Index n = 0; n < batch_; ++n) FinishRow(n);
    if (job_.reduces()) Reduce();
    job_.kept_centres.Put(0, kept_.rows);
  }

 private:
  Scratch<T> Layout(Arena& arena, const Device& device) const {
    const Index padded = VectorBatch<T>(batch_), block = blocks_.largest();
    return {arena.Take<RowSummary>(batch_),
            arena.Take<T>(batch_),
            arena.Take<T>(batch_),
            arena.TakeMatrix<T>(padded, dim_),
            arena.Take<T>(PackedSize<T>(dim_, padded)),
            TakeRowScratch<T>(arena, job_, device),
            ForEachThread(arena, blocks_.threads(), [&](Arena& own) {
              return BlockScratch<T>{{own, padded},
                                     own.TakeMatrix<T>(block, padded),
                                     own.Take<T>(block),
                                     {own, job_.weight, block},
                                     {own, job_.options.precision, device.isa, block, dim_}};
            })};
  }

  void StartRow(Index n, const RowScratch<T>& own) const {
    const T* x = own.data.ReadRow(n);
    RowSummary& row = scratch_.rows[n] = job_.StartRow(n, ExactInverseLength(x, dim_));
    PutScaled<T>(scratch_.directions.Row(n), x, row.inverse_length, dim_);
    MeasureTarget(job_, x, own.weight, targets_[n], row);
    scratch_.hard_above[n] = row.hard_above;
    scratch_.hard_shift[n] = row.hard_shift;
  }

  void RunBlock(Range centres, Range next, const BlockScratch<T>& own) const {
    const Matrix<T> weight = own.weight.Read(centres);
    const Matrix<T> cosines =
        centres.end <= kept_.rows ? RowsOf(kept_, centres) : own.cosines.Rows(0, centres.size());
    own.gemm.Multiply(weight, directions_, cosines, {}, {MemoryOf<T>(job_.weight, next)});
    MeasureCentres(weight, own.inverse_lengths);
    for (Index i = 0; i < weight.rows; ++i) {
      job_.inverse_lengths.Put(centres.begin + i, own.inverse_lengths[i]);
    }
    MakeCosines(cosines, own.inverse_lengths, sub_centers_);
    if (wants_pred_) TallyBestCentre(cosines, centres.begin, own.tally);
    HideTargets(cosines, centres, targets_, sub_centers_);
    TallyOthers(job_.options.has_negative_rule() ? WithRule(cosines, own) : cosines,
                job_.options.scale, own.tally);
  }

  // In the thread's own buffer, since the backward pass needs the kept cosines as they are.
  Matrix<T> WithRule(const Matrix<T>& cosines, const BlockScratch<T>& own) const {
    const Matrix<T> values = own.cosines.Rows(0, cosines.rows);
    const Vec<T> filter_above = Splat<T>(job_.options.filter_above());
    for (Index n = 0; n < cosines.cols; n += kLanes<T>) {
      const NegativeRule<Vec<T>> rule{filter_above, Load(scratch_.hard_above + n, batch_ - n),
                                      Load(scratch_.hard_shift + n, batch_ - n)};
      for (Index i = 0; i < cosines.rows; ++i)
        Store(&values(i, n), rule.Value(Load(&cosines(i, n))));
    }
    return values;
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
    for (const BlockScratch<T>& thread : scratch_.block_threads) {
      row.others.Merge(thread.tally.others[n], job_.options.scale);
      const double cosine = thread.tally.best_cosine[n];
      const Index centre = thread.tally.best_centre[n];
      if (std::isnan(cosine) || cosine > row.best_cosine ||
          (cosine == row.best_cosine && centre < best_centre)) {
        row.best_cosine = cosine, best_centre = centre;
      }
    }
    job_.PutRow(n, row, std::isnan(row.best_cosine) ? -1 : best_centre);
  }

  const MarginSoftmaxForward<cpu, T>& job_;
  const Index batch_, dim_, sub_centers_;
  const bool wants_pred_;
  const Matrix<T> kept_;
  const std::vector<Index> targets_;
  const ClassBlocks<T> blocks_;
  const Scratch<T> scratch_;
  Panels<T> directions_{};
};

template <class T>
void Run(const MarginSoftmaxForward<cpu, T>& job, const Device& device) {
  Forward<T>(job, device).Run();
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(MarginSoftmaxForward)
