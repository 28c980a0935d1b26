// The order in which classes or centres compete for a row's best.
#pragma once

#include "operator/margin_softmax_loss/rows.h"

namespace mxop {

template <class T>
struct Candidate {
  T cosine = kBelowAllCosines;  // With this index, it stands for none.
  std::int32_t index = -1;

  // A NaN gets in as infinity, which no cosine is and none beats.
  MXOP_SHARED static Candidate Of(T cosine, Index index) {
    return {cosine == cosine ? cosine : T{INFINITY}, static_cast<std::int32_t>(index)};
  }

  // Of equal ones the lowest index wins.
  MXOP_SHARED bool Beats(const Candidate& other) const {
    return cosine > other.cosine || (cosine == other.cosine && index < other.index);
  }
};

}  // namespace mxop
