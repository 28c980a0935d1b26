// Fills a PairList while the CPU's forward pass walks over the classes.
//
// A thread sifts each block by the sums that it knows, and appends what passes. When the list is
// full, the threads stop, pool their sums and sift the list again. That leaves about k pairs in a
// row whatever the order of the classes, so the list's size depends on neither them nor the
// threads. When this happens depends on the threads' timing, but which pairs are drawn in the end
// does not.
#pragma once

#include <atomic>
#include <optional>

#include "operator/margin_softmax_loss/sampled_gradient/pair_list_cpu.h"
#include "operator/margin_softmax_loss/sampled_gradient/sieve_cpu.h"
#include "operator/margin_softmax_loss/tally_cpu.h"

namespace mxop::MXOP_TARGET {

template <class T>
class Lister {
 public:
  struct Thread {
    Sieve<T> sieve;
    OthersOfRows* elsewhere;  // The other threads' sums at the last stop.
    PairRun<T> pairs;         // Of its last block.
    PairRun<T> piece;         // For Thin.
    std::optional<Index> waiting_block = {};
  };

  struct Scratch {
    Scratch(Arena& arena, const ClassBlocks& blocks, Index padded)
        : row_keys(arena.Take<std::uint32_t>(padded)),
          samples(arena.Take<double>(padded)),
          threads(ForEachThread(arena, blocks.threads(), [&](Arena& own) {
            return Thread{{own, padded},
                          own.Take<OthersOfRows>(padded / kLanes<double>),
                          PairRun<T>::Take(own, blocks.largest() * padded),
                          PairRun<T>::Take(own, kPairsInPiece)};
          })) {}

    std::uint32_t* row_keys;
    double* samples;  // Zero for a row that does not count.
    std::vector<Thread> threads;
  };

  Lister(const MarginSoftmaxForward<cpu, T>& job, const ClassBlocks& blocks,
         const RowRules<T>& rules, const std::vector<Tally<T>>& tallies, const Scratch& scratch,
         bool is_rough)
      : options_(job.options),
        padded_(VectorBatch<T>(job.data.rows)),
        blocks_(blocks),
        tallies_(tallies),
        rows_{&job.options, job.Keys(), scratch.row_keys, rules},
        samples_(scratch.samples),
        list_(job.kept_cosines.data(), ElementCount(job.kept_cosines.tensor), blocks.count(),
              is_rough),
        threads_(scratch.threads) {
    list_.Clear();
    for (Index n = 0; n < padded_; ++n) {
      scratch.row_keys[n] = rows_.keys.OfRow(n);
      scratch.samples[n] =
          job.Counts(n) ? (is_rough ? job.Samples() : *options_.gradient_samples) : 0;
    }
    for (const Thread& thread : threads_) {
      std::fill_n(thread.elsewhere, padded_ / kLanes<double>, OthersOfRows{});
    }
  }

  // After the thread's tally has got the block. If it returns false, the thread must stop.
  template <bool kHasRule>
  bool AddBlock(int thread, Index block, const Matrix<T>& cosines) {
    if (has_overflowed_) return true;
    Thread& own = threads_[thread];
    RaiseFloors(thread);
    own.sieve.template SiftBlock<kHasRule>(rows_, cosines, blocks_[block].begin, own.pairs);
    if (!Append(block, own.pairs)) own.waiting_block = block;
    return !own.waiting_block;
  }

  // After all threads have stopped or finished. Returns whether any had to stop.
  template <bool kHasRule>
  bool MakeRoom() {
    const auto waits = [](const Thread& thread) { return thread.waiting_block.has_value(); };
    if (std::none_of(threads_.begin(), threads_.end(), waits)) return false;
    SiftByAllSums<kHasRule>();
    used_ = list_.CloseGaps();
    for (Thread& thread : threads_) {
      if (waits(thread) && !Append(*thread.waiting_block, thread.pairs)) has_overflowed_ = true;
      thread.waiting_block.reset();
    }
    return true;
  }

  // After all threads have stopped or finished.
  template <bool kHasRule>
  const PairList<T>& SiftByAllSums() {
    Parallel(blocks_.threads(), [&](int thread) { SiftAgain<kHasRule>(thread); });
    return list_;
  }

  // Far more pairs than expected can be drawn. The backward pass then does without the list.
  bool has_overflowed() const { return has_overflowed_; }

 private:
  bool Append(Index block, const PairRun<T>& pairs) {
    const Index first = used_.fetch_add(pairs.size, std::memory_order_relaxed);
    if (first + pairs.size > list_.capacity()) return false;
    list_.Put(block, first, pairs);
    return true;
  }

  void RaiseFloors(int thread) const {
    const Thread& own = threads_[thread];
    for (Index n = 0, i = 0; n < padded_; n += kLanes<double>, ++i) {
      const OthersOfRows known =
          Merged(own.elsewhere[i], tallies_[thread].others()[i], options_.scale);
      own.sieve.SetFloors(n, known.top_cosine, known.exp_sum / Load(samples_ + n));
    }
  }

  template <bool kHasRule>
  void SiftAgain(int thread) {
    Thread& own = threads_[thread];
    for (Index i = 0; i < padded_ / kLanes<double>; ++i) {
      OthersOfRows sums;
      for (int other = 0; other < blocks_.threads(); ++other) {
        if (other != thread) sums = Merged(sums, tallies_[other].others()[i], options_.scale);
      }
      own.elsewhere[i] = sums;
    }
    RaiseFloors(thread);
    for (Index block = thread; block < blocks_.count(); block += blocks_.threads()) {
      if (list_[block].size > 0) list_.Shorten(block, Thin<kHasRule>(own, block, list_[block]));
    }
    if (own.waiting_block) own.pairs.size = Thin<kHasRule>(own, *own.waiting_block, own.pairs);
  }

  // Moves the pairs that still pass to the front of the run, and returns their number. The sieve
  // stores whole vectors, which could reach into the next run, so it writes to a piece of its own.
  template <bool kHasRule>
  Index Thin(Thread& own, Index block, const PairRun<T>& run) const {
    const BlockKeys keys = KeysOfBlock(rows_.keys, blocks_[block]);
    Index passed = 0;
    for (Index first = 0; first < run.size; first += kPairsInPiece) {
      const PairRun<T> source = run.Part(first, std::min(kPairsInPiece, run.size - first));
      own.sieve.template SiftRun<kHasRule>(rows_, source, keys, own.piece);
      own.piece.CopyTo(run.places + passed, run.cosines + passed);
      passed += own.piece.size;
    }
    return passed;
  }

  const MarginSoftmaxOptions& options_;
  const Index padded_;
  const ClassBlocks& blocks_;
  const std::vector<Tally<T>>& tallies_;
  const SievedRows<T> rows_;
  const double* samples_;
  const PairList<T> list_;
  std::vector<Thread> threads_;
  std::atomic<Index> used_ = 0;
  bool has_overflowed_ = false;
};

}  // namespace mxop::MXOP_TARGET
