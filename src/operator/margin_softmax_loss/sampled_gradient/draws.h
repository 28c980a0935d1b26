// The sampled gradient: which pairs of a row and another class enter it, on every device.
//
// A pair's gradient is proportional to its term e of the row's sum S over the other classes. With k
// samples, let floor = S / k. The pair is drawn with probability p = min(1, e / floor), and then
// counts as e / p = max(e, floor). So its expectation is e, at most k pairs are expected in a row,
// and the variances, e^2 (1 - p) / p <= e floor, add up to at most S^2 / k.
//
// A pair is drawn if e >= u floor, where u is uniform in (0, 1): the sum of a key of the row and
// one of the class, modulo 1. The keys are hashes of a seed and an index, so u does not depend on
// who asks for it, or when. The numbers of one row are independent, and so are those of one class.
//
// Label smoothing adds a term that is the same for all of a row's other classes. That has rank one,
// and stays exact. With sub-centres or a NegativeRule it has not, and is drawn by the same rule and
// the same u: each of its terms is 1, so its floor is the number of other classes over k.
#pragma once

#include <cstdint>

#include "kernel/types.h"

namespace mxop {

// How a backward pass finds its pairs.
enum class Pairs : std::int32_t {
  kAll,      // The exact gradient.
  kDrawn,    // It draws them among all cosines.
  kListed,   // It draws them among the candidates that the forward pass has listed.
  kWeighed,  // The forward pass has drawn them: see correction_cpu.h.
};

// SplitMix64's output for a counter (Steele, Lea and Flood, 2014).
MXOP_SHARED std::uint64_t Scramble(std::uint64_t counter) {
  std::uint64_t bits = (counter + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

class DrawKeys {
 public:
  // Each stream has its own keys.
  MXOP_SHARED DrawKeys(std::int32_t seed, Index stream, Index first_class, Index sub_centers)
      : start_(
            Scramble(static_cast<std::uint64_t>(stream) << 32 | static_cast<std::uint32_t>(seed))),
        first_class_(first_class),
        sub_centers_(static_cast<std::uint32_t>(sub_centers)) {}

  MXOP_SHARED std::uint32_t OfRow(Index n) const { return At(2 * n); }
  // Its class's, so that a draw does not depend on which sub-centre is the nearest.
  MXOP_SHARED std::uint32_t OfCentre(Index i) const {
    return At(2 * (first_class_ + static_cast<std::uint32_t>(i) / sub_centers_) + 1);
  }

 private:
  MXOP_SHARED std::uint32_t At(Index place) const { return Scramble(start_ + place) >> 32; }

  std::uint64_t start_;
  Index first_class_;
  std::uint32_t sub_centers_;
};

// A pair's u, in units of kTicketUnit: an odd number that fits int32. So a probability is off by at
// most that unit. U is uint32, or a vector of them.
template <class U>
MXOP_SHARED U Ticket(U row_key, U centre_key) {
  return (row_key + centre_key) >> 1 | 1;
}
inline constexpr double kTicketUnit = 0x1p-31;

// What a term counts as. A floor of zero leaves it as it is, and the product keeps a NaN.
template <class V>
MXOP_SHARED V Drawn(V term, V floor, V u) {
  return term >= u * floor ? (term > floor ? term : floor) : 0 * term;
}

}  // namespace mxop
