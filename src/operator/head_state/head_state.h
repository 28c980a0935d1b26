// What a head's margin does besides computing: it follows statistics, and draws in training only.
#pragma once

#include <cmath>

#include "kernel/tensor.h"

namespace mxop {

// Moves `state` by `rate` towards `value`, unless that would leave it not finite.
template <class Xpu, class T>
struct Follow {
  bool moves;
  double rate;
  Tensor<Xpu, 1, T> state, value;
  Result<Xpu, 1, T> output;  // The state afterwards.

  MXOP_SHARED void Put(Index i) const {
    T& own = state.dptr_[i];
    const T moved = moves ? own + rate * (static_cast<double>(value.dptr_[i]) - own) : own;
    if (moves && std::isfinite(moved)) own = moved;
    output.Put(i, own);
  }
};

template <class Xpu, class T>
struct InTraining {
  bool training;
  Tensor<Xpu, 1, T> values;
  Result<Xpu, 1, T> output;

  MXOP_SHARED void Put(Index i) const { output.Put(i, training ? values.dptr_[i] : 0); }
};

// Copies an output into the host's memory, or back from there.
template <class Xpu, class T>
struct CopyOutput {
  bool to_host;
  Result<Xpu, 1, T> output;
  void* host;

  std::size_t bytes() const { return ElementCount(output.tensor) * sizeof(T); }
  void* target() const { return to_host ? host : output.data(); }
  const void* source() const { return to_host ? output.data() : host; }
};

}  // namespace mxop
