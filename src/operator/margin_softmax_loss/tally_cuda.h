// The GPU's running sums over the other classes, and its search for the best one.
#pragma once

#include "kernel/cuda/targets.h"
#include "operator/margin_softmax_loss/candidate.h"
#include "operator/margin_softmax_loss/chunks_cuda.h"

namespace mxop::cuda {

// One sample's findings among some of the centres.
template <class T>
struct Tally {
  __device__ void Offer(const Candidate<T>& centre) {
    if (centre.Beats(best)) best = centre;
  }

  __device__ void Merge(const Tally& more, T scale) {
    others.Merge(more.others, scale);
    Offer(more.best);
  }

  OtherClassesOf<T> others;
  Candidate<T> best;  // This includes the target.
};

// A block takes a tile of the samples through one slice of the centres: every so-many-th of each
// chunk. Its threads stand `width` packs of samples across and `depth` centres deep. They merge
// their tallies in shared memory, so only one for each sample and slice reaches the workspace.
template <class T>
struct Tallies {
  static constexpr int kPack = Pack<T>::kSize;
  static constexpr int kAhead = 4;  // The centres that a thread loads before it uses the first.

  Tallies(Arena& arena, Index batch, Index chunk_centres)
      : width(std::clamp<Index>(CeilDiv(batch, kPack), 1, +kWarpSize)),
        depth(Block::kSize / width),
        tiles(CeilDiv(batch, width * kPack)) {
    constexpr Index kEnoughBlocks = 512;  // About four for each processor of the largest GPUs.
    const Index slices = std::min(CeilDiv(kEnoughBlocks, std::max<Index>(tiles, 1)),
                                  CeilDiv(chunk_centres, depth * kAhead));
    by_slice = TakeRows<Tally<T>>(arena, batch, slices);
  }

  // All that is known of a sample. Every lane gets it.
  __device__ Tally<T> Total(Warp warp, Index n, T scale) const {
    Tally<T> own;
    Spread(warp, 0, by_slice.cols, [&](Index slice) { own.Merge(by_slice(n, slice), scale); });
    own.others.Merge({Max(warp, own.others.top_cosine)}, scale);  // Gives all lanes one reference.
    const T best = Max(warp, own.best.cosine);
    return {
        {own.others.top_cosine, Sum(warp, own.others.exp_sum), Sum(warp, own.others.cosine_sum)},
        {best, Min(warp, own.best.cosine == best ? own.best.index : INT32_MAX)}};
  }

  int width, depth;
  Index tiles;
  Matrix<Tally<T>> by_slice;
};

// One chunk's products, and what is needed to read them.
template <class T>
struct ChunkToTally {
  static constexpr int kPack = Tallies<T>::kPack, kAhead = Tallies<T>::kAhead;

  // Takes the pack of samples from `first` on through the centres `start`, `start + step` and so
  // on. The plain form has no NegativeRule, and looks for no best centre.
  template <bool kPlain>
  __device__ void Add(Index first, Index start, Index step, Tally<T>* tallies) const {
    unsigned own_centres[kPack];  // The first of the sample's class. It wraps around for none.
    NegativeRule<T> rules[kPack];
    for (int s = 0; s < kPack; ++s) {
      const Index n = first + s < batch ? first + s : first;
      own_centres[s] = static_cast<unsigned>(targets[n] * sub_centers);
      if (!kPlain) rules[s] = {filter_above, T(rows[n].hard_above), T(rows[n].hard_shift)};
    }
    for (Index i = start; i < products.rows; i += kAhead * step) {
      Pack<T> packs[kAhead];
      T factors[kAhead];
      MXOP_UNROLL for (int a = 0; a < kAhead; ++a) {
        const Index centre = i + a * step < products.rows ? i + a * step : i;
        packs[a] = Load(products.Row(centre) + first), factors[a] = to_cosine[centre];
      }
      MXOP_UNROLL for (int s = 0; s < kPack; ++s) {
        OtherClassesOf<T> more;
        T values[kAhead];
        bool counts[kAhead];
        MXOP_UNROLL for (int a = 0; a < kAhead; ++a) {
          const auto centre = static_cast<unsigned>(first_centre + i + a * step);
          const bool is_seen = i + a * step < products.rows && packs[a][s] != kHidden<T>;
          const T cosine = Cosine(packs[a][s], factors[a]);
          if (!kPlain && is_seen) tallies[s].Offer(Candidate<T>::Of(cosine, centre));
          values[a] = kPlain ? cosine : rules[s].Value(cosine);
          counts[a] = is_seen && centre - own_centres[s] >= sub_centers;
          if (counts[a]) more.top_cosine = std::fmax(more.top_cosine, values[a]);
        }
        MXOP_UNROLL for (int a = 0; a < kAhead; ++a) {
          const T term = std::exp(scale * (values[a] - more.top_cosine));
          more.exp_sum += counts[a] ? term : 0;
          more.cosine_sum += counts[a] ? values[a] : 0;
        }
        tallies[s].others.Merge(more, scale);
      }
    }
  }

  Matrix<T> products;
  const T* to_cosine;
  Index first_centre, batch;
  Targets targets;
  const RowSummary* rows;
  T scale, filter_above;
  unsigned sub_centers;
};

template <bool kPlain, class T>
void AddChunk(const Device& device, const Tallies<T>& tallies, const ChunkToTally<T>& chunk) {
  constexpr int kPack = Tallies<T>::kPack;
  const Index slices = tallies.by_slice.cols;
  const auto add = [=] __device__(Block block, Index item) {
    const Index slice = item / tallies.tiles, samples = tallies.width * kPack;
    const Index tile_start = item % tallies.tiles * samples;
    const Index first = tile_start + block.rank() % tallies.width * kPack;
    const int level = block.rank() / tallies.width;
    Tally<T> own[kPack];
    if (level < tallies.depth && first < chunk.batch) {
      chunk.template Add<kPlain>(first, slice * tallies.depth + level, slices * tallies.depth, own);
    }
    Tally<T>* const shared = SharedScratch<Tally<T>>();
    for (int s = 0; s < kPack; ++s) shared[block.rank() * kPack + s] = own[s];
    block.Sync();
    if (block.rank() < samples && tile_start + block.rank() < chunk.batch) {
      Tally<T>& kept = tallies.by_slice(tile_start + block.rank(), slice);
      Tally<T> total = chunk.first_centre == 0 ? Tally<T>{} : kept;
      for (int i = 0; i < tallies.depth; ++i)
        total.Merge(shared[i * samples + block.rank()], chunk.scale);
      kept = total;
    }
    block.Sync();  // Before the next item overwrites the shared memory.
  };
  ForEach<Block>(device, slices * tallies.tiles, add,
                 {1, kMostBlocks, Block::kSize * kPack * sizeof(Tally<T>)});
}

}  // namespace mxop::cuda
