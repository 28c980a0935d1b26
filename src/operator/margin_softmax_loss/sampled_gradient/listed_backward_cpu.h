// The CPU's backward pass from a list of pairs: how the threads walk over the centres.
#pragma once

#include "operator/margin_softmax_loss/row_grads_cpu.h"
#include "operator/margin_softmax_loss/sampled_gradient/listed_products_cpu.h"

namespace mxop::MXOP_TARGET {

// Pairs visit the rows at random, so the directions and their gradients should stay in L2. Where
// they are too large for that, a thread takes a span of several blocks, one slice of columns at a
// time.
template <class T>
class ListedSpans {
 public:
  ListedSpans(const MarginSoftmaxInputs& job, const ClassBlocks& blocks)
      : blocks_(blocks),
        slice_(std::max<Index>(1, kSliceBytes / (2 * sizeof(T) * kStripWidth<T> *
                                                 std::max<Index>(job.data.rows, 1))) *
               kStripWidth<T>),
        size_(slice_ >= job.data.cols
                  ? 1
                  : std::clamp<Index>(blocks.count() / (4 * blocks.threads()), 1, kMostBlocks)) {}

  Index slice_width() const { return slice_; }
  Index largest() const { return CentresOf({0, size_}).size(); }
  Range CentresOf(Range span) const { return {blocks_[span.begin].begin, blocks_[span.end].begin}; }

  // Calls body(span) for the ranges of blocks of one thread.
  template <class Body>
  void ForEach(int thread, const Body& body) const {
    for (Index first = thread * size_; first < blocks_.count();
         first += blocks_.threads() * size_) {
      body(Range{first, std::min(first + size_, blocks_.count())});
    }
  }

  Index MostCandidates(const PairList<T>& list) const {
    Index most = 0;
    for (Index block = 0, in_span = 0; block < blocks_.count(); ++block) {
      in_span = (block % size_ == 0 ? 0 : in_span) + list[block].size;
      most = std::max(most, in_span);
    }
    return most;
  }

 private:
  // At batch 512 on an Ice Lake, with 1.25 MiB of L2, slices save a fifth of the pass. Twice these
  // bytes save nothing, and spans of 6 and of 64 blocks are a tenth slower.
  static constexpr Index kSliceBytes = 512 << 10, kMostBlocks = 16;

  const ClassBlocks& blocks_;
  Index slice_, size_;
};

template <class T>
class ListedBackward {
 public:
  ListedBackward(const MarginSoftmaxBackward<cpu, T>& job, bool is_weighed, const Device& device)
      : job_(job),
        is_weighed_(is_weighed),
        batch_(job.data.rows),
        dim_(job.data.cols),
        targets_(ReadTargets(job)),
        blocks_(BlocksOfCentres<T>(job, device)),
        spans_(job, blocks_),
        list_(job.kept_cosines.dptr_, ElementCount(job.kept_cosines), blocks_.count(), is_weighed),
        scratch_(CarveWorkspace(device, [&](Arena& arena) { return Layout(arena, device); })) {}

  void Run() const {
    if (!scratch_.rows.Start()) return;
    const ListedRows<T> rows = StartRows();
    scratch_.rows.SumOverClasses([&](int thread, const Matrix<T>& direction_grads) {
      T* centre_sum = scratch_.threads[thread].centre_sum;
      const bool sums_centres = rows.smoothing_row && job_.data_grad.wanted();
      std::fill_n(centre_sum, dim_, 0);
      spans_.ForEach(thread, [&](Range span) {
        RunSpan(rows, span, direction_grads, thread);
        if (!sums_centres) return;
        // In two stages, since one sum over a million similar centres would drift in float32.
        AddScaled(centre_sum, direction_grads.Row(batch_), T{1}, dim_);
        Fill(direction_grads.Rows(batch_, 1), T{0});
      });
      FinishStreaming();
      for (Index n = 0; sums_centres && n < batch_; ++n) {
        AddScaled(direction_grads.Row(n), centre_sum, rows.factors.uniform[n], dim_);
      }
    });
  }

 private:
  struct Thread {
    WideRows<T> weight, weight_grad;
    ListedProducts<T> products;
    T* centre_sum;  // The gradient of the smoothing's row.
  };
  struct Scratch {
    RowGrads<T> rows;
    Sieve<T> sieve;
    std::vector<Thread> threads;
  };

  Scratch Layout(Arena& arena, const Device& device) const {
    const Index centres = spans_.largest(), candidates = spans_.MostCandidates(list_);
    const Index padded = VectorBatch<T>(batch_ + 1);
    return {{arena, job_, targets_, padded, blocks_.threads(), device},
            {arena, padded},
            ForEachThread(arena, blocks_.threads(), [&](Arena& own) {
              return Thread{{own, job_.weight, centres},
                            {own, job_.weight_grad, centres},
                            {own, centres, candidates},
                            own.Take<T>(dim_)};
            })};
  }

  ListedRows<T> StartRows() const {
    const MarginSoftmaxOptions& options = job_.options;
    const RowFactors<T>& factors = scratch_.rows.factors;
    const Matrix<T>& directions = scratch_.rows.directions;
    for (Index n = 0; n < directions.rows; n += kLanes<T>) {
      scratch_.sieve.SetFloors(n, Load(factors.top_cosine + n), Load(factors.floor + n));
    }
    ListedRows<T> rows{
        {&options, job_.Keys(), factors.key, {options, factors.hard_above, factors.hard_shift}},
        scratch_.sieve,
        factors,
        directions,
        std::nullopt};
    if (options.label_smoothing == 0 || options.draws_smoothing()) return rows;
    rows.smoothing_row = batch_;
    for (Index n = 0; n < batch_; ++n) {
      AddScaled(directions.Row(batch_), directions.Row(n), factors.uniform[n], dim_);
      factors.target[n] -= factors.uniform[n];
    }
    return rows;
  }

  void RunSpan(const ListedRows<T>& rows, Range span, const Matrix<T>& direction_grads,
               int thread) const {
    const Thread& own = scratch_.threads[thread];
    const Range centres = spans_.CentresOf(span);
    const Matrix<T> weight = own.weight.Read(centres);
    for (Index block = span.begin; block < span.end; ++block) {
      const PairRun<T> run = list_[block];
      own.products.Collect(rows, run, is_weighed_ ? list_.WeightsOf(run) : nullptr, blocks_[block],
                           blocks_[block].begin - centres.begin, weight,
                           job_.inverse_lengths.dptr_ + centres.begin);
    }
    const auto multiply = [&](const Matrix<T>& weight_grad, bool add) {
      own.products.Multiply({weight, weight_grad, rows.directions, direction_grads, add, Streams()},
                            spans_.slice_width());
    };
    if (!job_.weight_grad.wanted()) return multiply({}, false);
    own.weight_grad.Write(centres, [&](const Matrix<T>& weight_grad, bool add) {
      multiply(weight_grad, add);
      scratch_.rows.AddTargets(weight, centres, weight_grad, thread);
    });
  }

  // Whether the weight's gradient is written past the caches. Its rows must be whole cache lines.
  bool Streams() const {
    const StoredRows& grad = job_.weight_grad;
    const Index row_bytes = dim_ * sizeof(T);
    return grad.request == Request::kWrite && !grad.is_narrow() &&
           grad.rows * row_bytes >= kStreamedBytes &&
           (reinterpret_cast<std::uintptr_t>(grad.data) | row_bytes) % 64 == 0;
  }

  const MarginSoftmaxBackward<cpu, T>& job_;
  const bool is_weighed_;
  const Index batch_, dim_;
  const std::vector<Index> targets_;
  const ClassBlocks blocks_;
  const ListedSpans<T> spans_;
  const PairList<T> list_;
  const Scratch scratch_;
};

}  // namespace mxop::MXOP_TARGET
