// The elimination as inv and solve run it.
#pragma once

#include "operator/inv/inv.h"
#include "operator/singular/singular_op.h"

namespace mxop {

// Eliminates the first input. fill(job) says what becomes of it.
template <class Xpu, class T, class Fill>
void RunElimination(const Call<Xpu, T>& call, const SingularOptions& options, const Fill& fill) {
  const auto rcond = static_cast<T>(options.rcond.value_or(kRcondOfLu<T>));
  Index singular = kNoIndex;
  Launch<Eliminate>(call, [&](auto& job) {
    job.rcond = rcond;
    job.check = options.check;
    job.a = call.in[0];
    job.first_singular = &singular;
    fill(job);
  });
  if (options.check) RequireNoneSingular("be invertible", singular, call.in[0].shape, rcond);
}

}  // namespace mxop
