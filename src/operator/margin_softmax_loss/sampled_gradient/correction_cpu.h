// precision="int8" on the CPU: from the screen's rough cosines r to an unbiased sum.
//
// The walk over the centres has summed and listed rough cosines. A pair is drawn as in draws.h, but
// by its rough term, with probability p. Only then is its exact cosine c computed, and
//
//   sum over all of exp(scale r) + sum over the drawn of (exp(scale c) - exp(scale r)) / p
//
// has the exact sum as its expectation, whatever r is. A drawn pair's gradient is that of c, over
// p. The list keeps c and 1 / p for the backward pass, which draws nothing itself.
//
// Label smoothing's sum of cosines is corrected likewise where its pairs are drawn. Otherwise it is
// exact: the row's product with the sum of all centres' directions.
#pragma once

#include "kernel/cpu/exp.h"
#include "operator/margin_softmax_loss/sampled_gradient/pair_list_cpu.h"

namespace mxop::MXOP_TARGET {

// No bias is not enough: a class that the screen underrates is rarely drawn, and then counts for
// far too much. So the screen is used only while its errors are small in the logits.
//
// A direction with the screen's error e moves a cosine by about e / sqrt(dim), since what rounding
// takes from it points nowhere in particular. But near neighbours round alike, and the product of
// their errors is up to e^2.
class RoughLogits {
 public:
  explicit RoughLogits(const MarginSoftmaxForward<cpu, float>& job)
      : slope_(job.options.scale), spread_(1 / std::sqrt(1.0 * job.data.cols)) {
    for (Index n = 0; job.options.use_hard_negatives && n < job.data.rows; ++n) {
      slope_ = std::max(slope_, job.options.scale * (std::abs(job.hard_shift[n]) + 2));
    }
  }

  // False for NaN. With two standard deviations, the logits must stay within 1.
  bool AreFine(double error) const { return slope_ * error * (error + 2 * spread_) <= 1; }

 private:
  double slope_;  // The steepest of a logit by its cosine.
  double spread_;
};

class Correction {
 public:
  Correction(Arena& arena, const MarginSoftmaxForward<cpu, float>& job, const ClassBlocks& blocks,
             const Matrix<float>& directions)
      : job_(job),
        options_(job.options),
        blocks_(blocks),
        directions_(directions),
        sums_centres_(options_.label_smoothing > 0 && !options_.draws_smoothing()),
        top_(arena.Take<float>(directions.rows)),
        floor_(arena.Take<float>(directions.rows)),
        row_keys_(arena.Take<std::uint32_t>(directions.rows)),
        threads_(ForEachThread(arena, blocks.threads(), [&](Arena& own) {
          const Index pairs = kPairsInPiece + directions.rows;
          return Thread{
              {own, job.weight, blocks.largest()},    PairRun<float>::Take(own, pairs),
              own.Take<float>(pairs + kLanes<float>), own.Take<Nearest>(pairs + kPairsAtOnce),
              own.Take<Sums>(directions.rows),        own.Take<float>(directions.cols),
              own.Take<double>(directions.cols)};
        })) {}

  // Corrects the rows' sums over the other classes, and the list. Returns false if that shows the
  // screen to be far off after all, as it would have to be for a sum to become negative.
  bool Run(const PairList<float>& list, const RowRules<float>& rules, RowSummary* rows) const {
    for (Index n = 0; n < directions_.rows; ++n) {
      top_[n] = job_.Counts(n) ? rows[n].others.top_cosine : kAboveAllCosines;
      floor_[n] = job_.Counts(n) ? rows[n].others.exp_sum / job_.Samples() : INFINITY;
      row_keys_[n] = job_.Keys().OfRow(n);
    }
    Parallel(blocks_.threads(), [&](int thread) {
      [[maybe_unused]] const FlushDenormals flush;
      const Thread& own = threads_[thread];
      std::fill_n(own.sums, directions_.rows, Sums{});
      std::fill_n(own.centre_sum, directions_.cols, 0);
      for (Index block = thread; block < blocks_.count(); block += blocks_.threads()) {
        RunBlock(own, list, rules, block);
      }
    });
    bool is_near = true;
    for (Index n = 0; n < job_.data.rows; ++n) is_near &= FinishRow(n, rows[n]);
    return is_near;
  }

 private:
  struct Sums {
    double exp_sum, cosine_sum;
  };
  struct Nearest {
    float cosine;
    Index centre;
  };
  struct Thread {
    WideRows<float> weight;
    PairRun<float> exact;  // A piece's pairs, with each class's truly nearest centre.
    float* rough;          // Their rough cosines.
    Nearest* nearest;      // For the pairs as they were listed.
    Sums* sums;            // What each row's must grow by.
    float* block_sum;
    double* centre_sum;
  };

  void RunBlock(const Thread& own, const PairList<float>& list, const RowRules<float>& rules,
                Index block) const {
    const Range centres = blocks_[block];
    const Matrix<float> weight = own.weight.Read(centres);
    const float* inverse_lengths = job_.inverse_lengths.data() + centres.begin;
    const PairRun<float> run = list[block];
    const BlockKeys keys = KeysOfBlock(job_.Keys(), centres);
    for (Index first = 0, end = 0; first < run.size; first = end) {
      end = EndOfClass(run, std::min(first + kPairsInPiece, run.size) - 1);
      const PairRun<float> piece = run.Part(first, end - first);
      const PairRun<float> exact = ComputePairs(own, piece, weight, inverse_lengths);
      Weigh(own, exact, rules, keys, list.WeightsOf(piece));
      exact.CopyTo(piece.places, piece.cosines);
    }
    if (!sums_centres_) return;
    // In two stages, since one sum over a million similar centres would drift in float32.
    for (Index i = 0; i < weight.rows; ++i) {
      PutScaled(own.block_sum, weight.Row(i), inverse_lengths[i], weight.cols, i > 0);
    }
    for (Index k = 0; k < weight.cols; ++k) own.centre_sum[k] += own.block_sum[k];
  }

  Index FirstCentre(const PairRun<float>& run, Index pair) const {
    const auto centre = static_cast<std::int32_t>(run.Centre(pair));  // Divides faster in 32 bits.
    return centre - centre % static_cast<std::int32_t>(options_.sub_centers);
  }

  Index EndOfClass(const PairRun<float>& run, Index pair) const {
    const Index next = FirstCentre(run, pair) + options_.sub_centers;
    while (pair < run.size && run.Centre(pair) < next) ++pair;
    return pair;
  }

  // The result is ordered by centre, as the list must be.
  PairRun<float> ComputePairs(const Thread& own, const PairRun<float>& run,
                              const Matrix<float>& weight, const float* inverse_lengths) const {
    for (Index first = 0; first < run.size; first += kPairsAtOnce) {
      FindNearest(run, first, weight, inverse_lengths, own.nearest + first);
    }
    PairRun<float> exact = own.exact;
    for (Index begin = 0, end = 0; begin < run.size; begin = end) {
      end = EndOfClass(run, begin);
      for (Index first = FirstCentre(run, begin), i = first; i < first + options_.sub_centers;
           ++i) {
        for (Index pair = begin; pair < end; ++pair) {
          if (own.nearest[pair].centre != i) continue;
          exact.places[exact.size] = PlaceOfPair<std::uint32_t>(run.Row(pair), i);
          exact.cosines[exact.size] = own.nearest[pair].cosine;
          own.rough[exact.size++] = run.cosines[pair];
        }
      }
    }
    return exact;
  }

  // For kPairsAtOnce from `first` on. Past the run's end, it repeats the last.
  MXOP_INLINE void FindNearest(const PairRun<float>& run, Index first, const Matrix<float>& weight,
                               const float* inverse_lengths, Nearest* nearest) const {
    const auto pair_at = [&](Index step) { return std::min(first + step, run.size - 1); };
    const float* later = weight.Row(run.Centre(pair_at(kPairsAhead)));
    const float* directions[kPairsAtOnce];
    Index classes[kPairsAtOnce];  // Their first centres.
    MXOP_UNROLL
    for (int p = 0; p < kPairsAtOnce; ++p) {
      directions[p] = directions_.Row(run.Row(pair_at(p)));
      classes[p] = FirstCentre(run, pair_at(p));
      nearest[p] = {kHidden<float>, classes[p]};
    }
    for (Index i = 0; i < options_.sub_centers; ++i) {
      Vec<float> sums[kPairsAtOnce] = {};
      ForEachVector<float>(weight.cols, [&](Index k, Index count) MXOP_INLINE_LAMBDA {
        __builtin_prefetch(later + k, 0, 2);
        MXOP_UNROLL
        for (int p = 0; p < kPairsAtOnce; ++p) {
          sums[p] += Load(directions[p] + k, count) * Load(weight.Row(classes[p] + i) + k, count);
        }
      });
      MXOP_UNROLL
      for (int p = 0; p < kPairsAtOnce; ++p) {
        const float cosine = Sum(sums[p]) * inverse_lengths[classes[p] + i];
        if (cosine > nearest[p].cosine) nearest[p] = {cosine, classes[p] + i};
      }
    }
  }

  // Draws among the pairs. Those that are not drawn get a weight of zero.
  void Weigh(const Thread& own, const PairRun<float>& run, const RowRules<float>& rules,
             const BlockKeys& keys, float* weights) const {
    using V = Vec<float>;
    const float scale = options_.scale, smoothing_floor = options_.smoothing_floor();
    const V smoothing = Splat(options_.draws_smoothing() ? 1.0f : 0.0f);
    for (Index first = 0; first < run.size; first += kLanes<float>) {
      const Index count = std::min<Index>(kLanes<float>, run.size - first);
      const PairVector<float> pairs(run, first);
      const NegativeRule<V> rule = rules.Of(pairs);
      const V exact = rule.Value(pairs.cosines()),
              rough = rule.Value(Load(own.rough + first, count));
      const V top = pairs(top_), floor = pairs(floor_);
      // The limit keeps a term that is far off finite, so that its row's sum shows it.
      const V exact_term = Exp(-Max(Splat(-40.0f), (top - exact) * scale));
      const V rough_term = Exp((rough - top) * scale);
      const V u = UniformNumbers<float>(pairs(row_keys_), pairs.OfCentres(keys));
      const V drawn = Drawn(rough_term, floor, u), weight = drawn > 0 ? drawn / rough_term : V{};
      Store(weights + first, weight, count);
      const V exp_sum = (exact_term - rough_term) * weight;
      const V cosine_sum = (exact - rough) * Drawn(smoothing, Splat(smoothing_floor), u);
      for (Index lane = 0; lane < count; ++lane) {
        Sums& sums = own.sums[run.Row(first + lane)];
        sums.exp_sum += exp_sum[lane], sums.cosine_sum += cosine_sum[lane];
      }
    }
  }

  bool FinishRow(Index n, RowSummary& row) const {
    if (!job_.Counts(n)) return true;
    OtherClasses& others = row.others;
    const double rough_sum = others.exp_sum;
    if (sums_centres_) others.cosine_sum = row.target.exists() ? -row.target.cosine : 0;
    for (const Thread& own : threads_) {
      others.exp_sum += own.sums[n].exp_sum;
      others.cosine_sum += own.sums[n].cosine_sum;
      for (Index k = 0; sums_centres_ && k < directions_.cols; ++k) {
        others.cosine_sum += directions_(n, k) * own.centre_sum[k];
      }
    }
    constexpr double kFarOff = 4;  // RoughLogits allows a factor of e.
    return !(others.exp_sum * kFarOff < rough_sum || others.exp_sum > kFarOff * rough_sum);
  }

  // Several products hide each other's waits for the cache and for their sums.
  static constexpr int kPairsAtOnce = 4, kPairsAhead = 16;

  const MarginSoftmaxForward<cpu, float>& job_;
  const MarginSoftmaxOptions& options_;
  const ClassBlocks& blocks_;
  Matrix<float> directions_;
  bool sums_centres_;
  float *top_, *floor_;
  std::uint32_t* row_keys_;
  std::vector<Thread> threads_;
};

}  // namespace mxop::MXOP_TARGET
