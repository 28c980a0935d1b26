// SphereFace's continuation of the cosine, which several margins use.
#pragma once

#include <cmath>

#include "kernel/error.h"
#include "kernel/types.h"

namespace mxop {

inline constexpr double kPi = 3.14159265358979323846;

struct Descent {
  double value, slope;
};

// (-1)^k cos(phi) - 2 k. With k = floor(phi / pi) it is continuous and never rises.
MXOP_SHARED Descent DescendingCosine(double phi, double k) {
  const double sign = std::fmod(k, 2.0) == 0 ? 1 : -1;
  return {sign * std::cos(phi) - 2 * k, -sign * std::sin(phi)};
}

// For an operator's inference, and not its options' parser: a stored graph must still load.
inline void RequireRadians(const char* name, double angle) {
  Require(std::fabs(angle) <= kPi, name, " must be in radians, from -pi to pi, got ", angle,
          " (so many degrees are ", angle * kPi / 180, " radians)");
}

}  // namespace mxop
