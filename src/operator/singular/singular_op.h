// The options and the error of the operators that test for singular matrices.
#pragma once

#include <iomanip>

#include "definition/operator.h"
#include "operator/singular/singular.h"

namespace mxop {

struct SingularOptions {
  std::optional<double> rcond;
  bool check = true;
};

// `first` is what a kernel has found among matrices of shape `a`, which must follow the rule.
inline void RequireNoneSingular(const char* rule, Index first, const Shape& a, double rcond) {
  if (first == kNoIndex) return;
  Fail("a must ", rule, ", but ", MatrixAt(first, a),
       " is singular to working precision (rcond = ", std::setprecision(3), rcond,
       "; check=False gives NaN for it instead)");
}

// For an operator within a gradient, whose matrices the forward pass has tested.
inline Attributes AlreadyTested() { return {{"rcond", "0"}, {"check", "False"}}; }

template <class Options>
Operator<Options> WithSingularOptions(Operator<Options> op) {
  return op
      .Option("rcond", &Options::rcond,
              "A matrix is singular if its smallest singular value, in units that balance it, is "
              "below this. None stands for 4 times the type's epsilon, or 32 times with a QR. 0 "
              "tests only for an exact zero.",
              AtLeast(0))
      .Option("check", &Options::check,
              "Whether a singular matrix is an error. Otherwise what needs its inverse is NaN.");
}

}  // namespace mxop
