// The loss's second part alone, for a margin that depends on the targets' angles.
#pragma once

#include "operator/margin_softmax_loss/margin_softmax_loss.h"

namespace mxop {

template <class Xpu, class T>
struct TargetAngles : MarginSoftmaxInputs {
  Result<Xpu, 1, T> angles;

  // Zero for a row without a target here, so that the angles of all shards add up.
  MXOP_SHARED void Put(Index n, const TargetAngle& target) const {
    angles.Put(n, target.exists() ? target.radians() : 0);
  }
};

}  // namespace mxop
