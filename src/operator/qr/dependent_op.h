// The test of R as lstsq and QR's gradient run it.
#pragma once

#include "operator/qr/dependent.h"
#include "operator/singular/singular_op.h"

namespace mxop {

// `r` is that of matrices of shape `a`, which must follow the rule. See FindDependent for
// `spoiled`.
template <class Xpu, class T>
void RequireIndependent(const Call<Xpu, T>& call, const SingularOptions& options, const char* rule,
                        const Shape& a, const Array& r, const Array& spoiled) {
  const auto rcond = static_cast<T>(options.rcond.value_or(kRcondOfQr<T>));
  Index singular = kNoIndex;
  Launch<FindDependent>(call,
                        [&](auto& job) { job = {rcond, options.check, r, spoiled, &singular}; });
  if (options.check) RequireNoneSingular(rule, singular, a, rcond);
}

}  // namespace mxop
