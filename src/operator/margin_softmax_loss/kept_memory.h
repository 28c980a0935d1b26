// How much the forward pass keeps for the backward pass: cosines, or a list of pairs.
#pragma once

#include <algorithm>

#include "operator/margin_softmax_loss/options.h"

namespace mxop {

// The cosines of the first centres are kept for the backward pass, centre by centre; the others are
// computed again, which takes a fourth matrix product. The budget leaves 64 MiB of the exact
// loss's promised 256 MiB to the workspace.
inline constexpr Index kKeptCosineBytes = 192 << 20;
// A centre's cosines fill whole vectors on every device.
inline Index PaddedBatch(Index batch) { return RoundUp(batch, 16); }

// The limits and the overhead of sampled_gradient/pair_list_cpu.h.
inline constexpr Index kMostListedRows = 1 << 24, kMostListWords = 1 << 30;
inline constexpr Index kWordsPerRun = 2, kLeastCentresInRun = 48;
inline constexpr std::uint32_t kMostCentresInRun = 256;

// The length of the float32 array that holds a list of pairs, or 0 if a list would not pay.
inline Index PairListWords(const MarginSoftmaxOptions& options, Index batch, Index centres) {
  if (!options.gradient_samples || batch > kMostListedRows) return 0;
  const double samples = *options.gradient_samples, classes = centres / options.sub_centers;
  // On an Ice Lake a listed pair takes six times as long as one in the dense products. But at the
  // usual scales, a row draws half of its samples or fewer.
  if (4 * samples * (options.draws_smoothing() ? 2 : 1) > options.classes_in_use) return 0;
  // The vectors' spare rows take part in the smoothing's draws.
  const double all_pairs = PaddedBatch(batch) * classes;
  const double expected =
      batch * samples + (options.draws_smoothing() ? all_pairs / options.smoothing_floor() : 0);
  // Room for over 12 standard deviations beyond that, in float64's 3 words a pair.
  const double pairs = std::min(1.5 * expected + 128, all_pairs);
  const double words = 3 * pairs + kWordsPerRun * CeilDiv(centres, kLeastCentresInRun);
  return words <= kMostListWords ? static_cast<Index>(words) : 0;
}

// The length of the float32 array that holds such a list, or else the kept cosines. MXNet infers
// shapes without knowing types, so float64 cosines get the same bytes, and half as many are kept.
inline Index KeptWords(const MarginSoftmaxOptions& options, Index batch, Index centres) {
  if (const Index words = PairListWords(options, batch, centres)) return words;
  constexpr Index kMost = kKeptCosineBytes / sizeof(float);
  return std::clamp<Index>(PaddedBatch(std::min(batch, kMost)) * std::min(centres, kMost), 1,
                           kMost);
}

}  // namespace mxop
