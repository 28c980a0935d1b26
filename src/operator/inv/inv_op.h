// The elimination as inv and solve run it.
#pragma once

#include "definition/call.h"
#include "operator/inv/inv.h"

namespace mxop {

// Eliminates the first input. fill(job) says what becomes of it.
template <class Xpu, class T, class Fill>
void RunElimination(const Call<Xpu, T>& call, bool check, const Fill& fill) {
  Index singular = kNoIndex;
  Launch<Eliminate>(call, [&](auto& job) {
    job.check = check;
    job.a = call.in[0];
    job.first_singular = &singular;
    fill(job);
  });
  if (check && singular != kNoIndex) {
    Fail("a must be invertible, got a zero pivot in ", MatrixAt(singular, call.in[0].shape),
         " (check=False gives NaN for it instead)");
  }
}

}  // namespace mxop
