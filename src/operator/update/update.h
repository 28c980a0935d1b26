// One step of MXNet's SGD or Adam on a dense array, in place, at the speed of the memory.
//
// The formulas and states are those of MXNet's sgd_mom_update and adam_update, so either may go on
// from the other. There are no CUDA kernels: on a GPU, MXNet's own run at that speed.
#pragma once

#include <optional>

#include "kernel/device.h"

namespace mxop {

struct UpdateOptions {
  double lr = 0, wd = 0, rescale_grad = 1;
  std::optional<double> clip_gradient;
  std::optional<double> momentum;  // Adam's beta1.
  std::optional<double> beta2;     // Makes it Adam.
  double epsilon = 0;
};

template <class Xpu, class T>
struct UpdateWeight {
  UpdateOptions options;
  Tensor<Xpu, 1, T> grad, weight, mean, variance;
};

}  // namespace mxop
