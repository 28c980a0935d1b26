#include "operator/top_classes/top_classes.h"

#include "kernel/cpu/exp.h"
#include "operator/margin_softmax_loss/block_cosines_cpu.h"
#include "operator/margin_softmax_loss/target_angle_cpu.h"

namespace mxop::MXOP_TARGET {
namespace {

// The rows of one walk over the centres. It bounds the workspace, whatever the batch.
constexpr Index kRowsAtOnce = 256;

// Below these, rounding a centre and sifting its cosines took as long on a Zen 4 as the screen
// saved.
constexpr Index kFewestScreenedRows = 17, kNarrowestScreen = 64, kFewestScreenedElements = 8192;

// After a block in which the screen ruled out too little, it rests for some blocks: twice as many
// each time, so that crowded centres pay for it only rarely.
class Rests {
 public:
  bool SkipsBlock() { return left_ > 0 && left_--; }
  void Note(bool has_helped) {
    left_ = length_ = has_helped ? 0 : std::min(2 * length_ + 1, kLongest);
  }

 private:
  static constexpr int kLongest = 31;
  int length_ = 0, left_ = 0;
};

template <class T>
struct BlockScratch {
  Candidate<T>* heaps;
  T* bars;  // Those of the heaps, to load in vectors.
  Matrix<T> cosines;
  BlockCosines<T> block;
};

template <class T>
struct Scratch {
  WideRows<T> data;
  BatchDirections<T> directions;
  std::vector<BlockScratch<T>> threads;
};

template <class T>
class Search {
 public:
  Search(const TopClasses<cpu, T>& job, const Device& device)
      : job_(job),
        dim_(job.data.cols),
        blocks_(BlocksOfCentres<T>(job, device)),
        scratch_(CarveWorkspace(device, [&](Arena& arena) { return Layout(arena, device); })) {}

  void Run(Range rows) {
    PrepareDirections(rows);
    const Index padded = VectorBatch<T>(rows.size());
    Parallel(blocks_.threads(), [&](int thread) {
      [[maybe_unused]] const FlushDenormals flush;
      BlockScratch<T>& own = scratch_.threads[thread];
      for (Index n = 0; n < rows.size(); ++n) Best(own, n).Clear();
      std::fill_n(own.bars, padded, kBelowAllCosines);
      Rests rests;
      blocks_.ForEach(thread, [&](Range centres, Range next) {
        const Matrix<T> cosines = own.cosines.Block(0, 0, centres.size(), padded);
        own.block.Start(scratch_.directions, centres, next);
        if (!Screens(rows.size()) || !ScreenBlock(own, cosines, rests)) own.block.Compute(cosines);
        HideFartherCentres(cosines, job_.options.sub_centers);
        OfferBlock(cosines, centres.begin, rows.size(), own);
      });
    });
    for (Index n = 0; n < rows.size(); ++n) {
      const BestClasses<T> best = Best(scratch_.threads[0], n);
      for (int thread = 1; thread < blocks_.threads(); ++thread) {
        best.OfferAll(Best(scratch_.threads[thread], n));
      }
      job_.top.Put(rows.begin + n, best);
    }
  }

 private:
  Scratch<T> Layout(Arena& arena, const Device& device) const {
    const Index rows = std::min(job_.data.rows, kRowsAtOnce), padded = VectorBatch<T>(rows);
    const Index block = blocks_.largest();
    const BatchDirections<T> directions(arena, padded, dim_, Screens(rows), device.isa);
    const auto block_scratch = [&](Arena& own) {
      return BlockScratch<T>{own.Take<Candidate<T>>(rows * job_.top.k),
                             own.Take<T>(padded),
                             own.TakeMatrix<T>(block, padded),
                             {own, job_, directions, block, device.isa}};
    };
    return {
        {arena, job_.data, 1}, directions, ForEachThread(arena, blocks_.threads(), block_scratch)};
  }

  static constexpr bool kCanScreen = kHasScreen && std::is_same_v<T, float>;

  bool Screens(Index rows) const {
    return kCanScreen && job_.options.precision != Precision::kBfloat16 &&
           rows >= kFewestScreenedRows && dim_ >= kNarrowestScreen && dim_ <= kWidestScreen &&
           rows * dim_ >= kFewestScreenedElements;
  }

  // Returns whether it has filled in cosines that are exact wherever they could enter a heap.
  bool ScreenBlock(BlockScratch<T>& own, const Matrix<T>& cosines, Rests& rests) const {
    bool has_helped = false;
    if constexpr (kCanScreen) {
      if (rests.SkipsBlock()) return false;
      own.block.Round();
      own.block.Estimate(cosines);
      rests.Note(has_helped = own.block.LookAgainAbove(cosines, own.bars));
    }
    return has_helped;
  }

  BestClasses<T> Best(const BlockScratch<T>& own, Index n) const {
    return {own.heaps + n * job_.top.k, job_.top.k};
  }

  void PrepareDirections(Range rows) {
    for (Index n = 0; n < rows.size(); ++n) {
      const T* x = scratch_.data.ReadRow(rows.begin + n);
      PutScaled<T>(scratch_.directions.rows.Row(n), x, ExactInverseLength(x, dim_), dim_);
    }
    scratch_.threads[0].block.Prepare(scratch_.directions, rows.size());
  }

  // A thread meets its classes in ascending order, so one that only equals the bar has lost.
  void OfferBlock(const Matrix<T>& cosines, Index first_centre, Index rows,
                  const BlockScratch<T>& own) const {
    for (Index first = 0; first < rows; first += kLanes<T>) {
      const Vec<T> bars = Load(own.bars + first);
      Mask<T> all_lose = bars == bars;
      for (Index i = 0; i < cosines.rows; ++i) all_lose &= Load(&cosines(i, first)) <= bars;
      if (!Any(~all_lose)) continue;
      for (Index n = first; n < std::min(rows, first + kLanes<T>); ++n) {
        if (all_lose[n - first]) continue;
        const BestClasses<T> best = Best(own, n);
        for (Index i = 0; i < cosines.rows; ++i) {
          if (!(cosines(i, n) <= best.bar()))
            best.Offer(cosines(i, n), job_.ClassOf(first_centre + i));
        }
        own.bars[n] = best.bar();
      }
    }
  }

  const TopClasses<cpu, T>& job_;
  const Index dim_;
  const ClassBlocks blocks_;
  Scratch<T> scratch_;
};

template <class T>
void Run(const TopClasses<cpu, T>& job, const Device& device) {
  Search<T> search(job, device);
  for (Index first = 0; first < job.data.rows; first += kRowsAtOnce) {
    search.Run({first, std::min(job.data.rows, first + kRowsAtOnce)});
  }
}

template <class T>
void Run(const MergeTopClasses<cpu, T>& job, const Device& device) {
  Candidate<T>* scratch = CarveWorkspace(
      device, [&](Arena& arena) { return arena.Take<Candidate<T>>(job.batch() * job.top.k); });
  for (Index n = 0; n < job.batch(); ++n) job.Put(n, scratch);
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(TopClasses)
MXOP_CPU_KERNEL(MergeTopClasses)
