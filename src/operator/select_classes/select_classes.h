// Partial FC's sample of the classes, in time and memory that grow with the sample alone.
#pragma once

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>
#include <vector>

#include "kernel/types.h"

namespace mxop {

using Classes = std::vector<std::int32_t>;

// Returns `count` of [0, size), drawn uniformly without replacement, in ascending order.
//
// It first takes each number with one probability, by drawing the gaps between those that it takes,
// and then drops the surplus at random. Neither step favours a number, so all sets are as likely.
inline Classes DrawSorted(Index size, Index count, std::mt19937_64& engine) {
  const double expected = count + 4 * std::sqrt(count) + 4;  // Too few come once in 8,000 or less.
  const double gap_scale = expected < size ? 1 / std::log1p(-expected / size) : 0;
  const auto gap = [&] {  // Geometric, from a uniform number in (0, 1].
    return gap_scale == 0 ? 0 : std::log(((engine() >> 11) + 1) * 0x1p-53) * gap_scale;
  };
  Classes drawn;
  drawn.reserve(std::min<Index>(size, 2 * expected - count));
  while (static_cast<Index>(drawn.size()) < count) {
    drawn.clear();
    for (Index next = gap(); next < size; next += 1 + static_cast<Index>(gap())) {
      drawn.push_back(next);
    }
  }
  constexpr std::int32_t kDropped = -1;
  for (Index surplus = drawn.size() - count; surplus > 0;) {
    surplus -= std::exchange(drawn[engine() % drawn.size()], kDropped) != kDropped;
  }
  drawn.erase(std::remove(drawn.begin(), drawn.end(), kDropped), drawn.end());
  return drawn;
}

// All `positives`, which are ascending and distinct, and others up to `count`, in ascending order.
inline Classes ChooseClasses(const Classes& positives, Index classes, Index count,
                             std::uint64_t seed) {
  std::mt19937_64 engine(seed);
  const Index known = positives.size();
  Classes chosen = DrawSorted(classes - known, count - known, engine);
  Index passed = 0;  // A class exceeds its rank among the others by the positives before it.
  for (std::int32_t& rank : chosen) {
    while (passed < known && positives[passed] <= rank + passed) ++passed;
    rank += passed;
  }
  chosen.insert(chosen.end(), positives.begin(), positives.end());
  std::inplace_merge(chosen.begin(), chosen.end() - known, chosen.end());
  return chosen;
}

}  // namespace mxop
