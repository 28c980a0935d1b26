#include "operator/top_classes/top_classes.h"

#include "kernel/cpu/exp.h"
#include "operator/margin_softmax_loss/class_blocks_cpu.h"
#include "operator/margin_softmax_loss/target_angle_cpu.h"

namespace mxop::MXOP_TARGET {
namespace {

// The rows of one walk over the centres. It bounds the workspace, whatever the batch.
constexpr Index kRowsAtOnce = 256;

template <class T>
struct BlockScratch {
  Candidate<T>* heaps;
  T* bars;  // Those of the heaps, to load in vectors.
  Matrix<T> cosines;
  T* inverse_lengths;
  WideRows<T> weight;
  RoundedGemm<T> gemm;
};

template <class T>
struct Scratch {
  WideRows<T> data;
  Matrix<T> directions;
  T* packed_directions;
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

  void Run(Range rows) const {
    const Panels<T> directions = PackDirections(rows);
    Parallel(blocks_.threads(), [&](int thread) {
      [[maybe_unused]] const FlushDenormals flush;
      const BlockScratch<T>& own = scratch_.threads[thread];
      for (Index n = 0; n < rows.size(); ++n) Best(own, n).Clear();
      std::fill_n(own.bars, directions.cols, kBelowAllCosines);
      blocks_.ForEach(thread, [&](Range centres, Range next) {
        const Matrix<T> weight = own.weight.Read(centres);
        const Matrix<T> cosines = own.cosines.Block(0, 0, centres.size(), directions.cols);
        own.gemm.Multiply(weight, directions, cosines, {}, {MemoryOf<T>(job_.weight, next)});
        MeasureCentres(weight, own.inverse_lengths);
        MakeCosines(cosines, own.inverse_lengths, job_.options.sub_centers);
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
    const auto block_scratch = [&](Arena& own) {
      return BlockScratch<T>{own.Take<Candidate<T>>(rows * job_.top.k),
                             own.Take<T>(padded),
                             own.TakeMatrix<T>(block, padded),
                             own.Take<T>(block),
                             {own, job_.weight, block},
                             {own, job_.options.precision, device.isa, block, dim_}};
    };
    return {{arena, job_.data, 1},
            arena.TakeMatrix<T>(padded, dim_),
            arena.Take<T>(PackedSize<T>(dim_, padded)),
            ForEachThread(arena, blocks_.threads(), block_scratch)};
  }

  BestClasses<T> Best(const BlockScratch<T>& own, Index n) const {
    return {own.heaps + n * job_.top.k, job_.top.k};
  }

  Panels<T> PackDirections(Range rows) const {
    const Matrix<T> directions = scratch_.directions.Rows(0, VectorBatch<T>(rows.size()));
    for (Index n = 0; n < rows.size(); ++n) {
      const T* x = scratch_.data.ReadRow(rows.begin + n);
      PutScaled<T>(directions.Row(n), x, ExactInverseLength(x, dim_), dim_);
    }
    Fill(directions.Rows(rows.size(), directions.rows - rows.size()), T{0});
    return scratch_.threads[0].gemm.Pack(directions.Transposed(), scratch_.packed_directions);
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
  const Scratch<T> scratch_;
};

template <class T>
void Run(const TopClasses<cpu, T>& job, const Device& device) {
  const Search<T> search(job, device);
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
