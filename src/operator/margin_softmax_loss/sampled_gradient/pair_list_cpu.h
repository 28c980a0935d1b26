// The candidates for a sampled gradient, which the CPU's forward pass lists for its backward pass.
//
// A sum over some of the classes is at most the row's whole sum, so the pairs that it would draw
// include all those that are drawn in the end. These are the candidates.
#pragma once

#include <numeric>

#include "operator/margin_softmax_loss/class_blocks_cpu.h"

namespace mxop::MXOP_TARGET {

using BlockKeys = std::array<std::uint32_t, kMostCentresInRun>;

inline BlockKeys KeysOfBlock(const DrawKeys& keys, Range centres) {
  BlockKeys block{};
  for (Index i = 0; i < centres.size(); ++i) block[i] = keys.OfCentre(centres.begin + i);
  return block;
}

// A run is worked on in pieces that stay in L1.
inline constexpr Index kPairsInPiece = 1024;

// Pairs of one block, ordered by centre and then by row.
template <class T>
struct PairRun {
  std::uint32_t* places;
  T* cosines;
  Index size;

  // With room for a vector past the last pair.
  static PairRun Take(Arena& arena, Index pairs) {
    return {arena.Take<std::uint32_t>(pairs + kLanes<T>), arena.Take<T>(pairs + kLanes<T>), 0};
  }

  PairRun Part(Index first, Index count) const { return {places + first, cosines + first, count}; }

  // The new place may overlap this one.
  void CopyTo(std::uint32_t* new_places, T* new_cosines) const {
    std::memmove(new_places, places, size * sizeof(*places));
    std::memmove(new_cosines, cosines, size * sizeof(*cosines));
  }

  bool HasRowsBelow(Index rows) const {
    std::uint32_t highest = 0;
    for (Index pair = 0; pair < size; ++pair) highest = std::max(highest, places[pair]);
    return RowOfPlace(highest) < rows;
  }

  Index Row(Index pair) const { return RowOfPlace(places[pair]); }
  Index Centre(Index pair) const { return CentreOfPlace(places[pair]); }
};

// A vector's worth of a run's pairs. Past the run's end, they are hidden ones of row 0.
template <class T>
class PairVector {
 public:
  MXOP_INLINE PairVector(const PairRun<T>& run, Index first)
      : pairs_{run.places + first, run.cosines + first, kLanes<T>} {
    if (first + kLanes<T> <= run.size) return;
    for (Index lane = 0; lane < kLanes<T>; ++lane) {
      last_places_[lane] = first + lane < run.size ? pairs_.places[lane] : 0;
      last_cosines_[lane] = first + lane < run.size ? pairs_.cosines[lane] : kHidden<T>;
    }
    pairs_ = {last_places_, last_cosines_, kLanes<T>};
  }
  PairVector(const PairVector&) = delete;

  MXOP_INLINE Keys<T> places() const { return LoadShort<kLanes<T>>(pairs_.places); }
  MXOP_INLINE Vec<T> cosines() const { return Load(pairs_.cosines); }

  MXOP_INLINE Keys<T> OfCentres(const BlockKeys& keys) const {
    return Gather<kLanes<T>>(keys.data(), [&](int lane) { return pairs_.Centre(lane); });
  }

  // As AdjacentRows.
  template <class Element>
  MXOP_INLINE auto operator()(const Element* array) const {
    return Gather<kLanes<T>>(array, [&](int lane) { return pairs_.Row(lane); });
  }

 private:
  PairRun<T> pairs_;
  std::uint32_t last_places_[kLanes<T>];
  T last_cosines_[kLanes<T>];
};

// The runs of all blocks, in the array that otherwise holds the kept cosines. They lie in the order
// in which the threads came.
template <class T>
class PairList {
 public:
  // Pairs of float32 leave room for weights.
  PairList(float* words, Index word_count, Index blocks, bool has_weights)
      : blocks_(blocks),
        capacity_((word_count - kWordsPerRun * blocks) * sizeof(float) /
                  (sizeof(std::uint32_t) + sizeof(T) * (has_weights ? 2 : 1))),
        runs_(reinterpret_cast<Run*>(words)),
        cosines_(reinterpret_cast<T*>(runs_ + blocks)),
        places_(reinterpret_cast<std::uint32_t*>(cosines_ + capacity_)) {}

  Index capacity() const { return capacity_; }
  void Clear() const { std::fill_n(runs_, blocks_, Run{}); }

  PairRun<T> operator[](Index block) const {
    Run run = runs_[block];
    // After a failed forward pass the list is noise, which must still lead nowhere else.
    if (run.first < 0 || run.size < 0 || Index{run.first} + run.size > capacity_) run = {};
    return {places_ + run.first, cosines_ + run.first, run.size};
  }

  // One for each pair of a run of this list. They do not move with it.
  T* WeightsOf(const PairRun<T>& run) const {
    return reinterpret_cast<T*>(places_ + capacity_) + (run.cosines - cosines_);
  }

  // `pairs` may overlap their new place.
  void Put(Index block, Index first, const PairRun<T>& pairs) const {
    pairs.CopyTo(places_ + first, cosines_ + first);
    runs_[block] = {static_cast<std::int32_t>(first), static_cast<std::int32_t>(pairs.size)};
  }

  void Shorten(Index block, Index size) const {
    runs_[block].size = static_cast<std::int32_t>(size);
  }

  // Returns the number of pairs.
  Index CloseGaps() const {
    std::vector<Index> order(blocks_);
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(),
              [&](Index a, Index b) { return runs_[a].first < runs_[b].first; });
    Index used = 0;
    for (const Index block : order) {
      Put(block, used, (*this)[block]);
      used += runs_[block].size;
    }
    return used;
  }

 private:
  struct Run {
    std::int32_t first, size;
  };
  static_assert(sizeof(Run) == kWordsPerRun * sizeof(float));

  Index blocks_, capacity_;
  Run* runs_;
  T* cosines_;
  std::uint32_t* places_;
};

}  // namespace mxop::MXOP_TARGET
