// LSoftmax's beta, which shrinks after each backward pass unless the environment dictates it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <optional>

#include "definition/options.h"

namespace mxop {

struct BetaOptions {
  double beta = 1, beta_min = 0, scale = 1;
};

class BetaSchedule {
 public:
  explicit BetaSchedule(const BetaOptions& options) : options_(options), beta_(options.beta) {
    if (FromEnvironment<double>("BETA")) return;
    if (const auto step = FromEnvironment<Index>("GLOBAL_STEP")) Shrink(*step);
  }

  double ForForwardPass() {
    const auto given = FromEnvironment<double>("BETA");
    dictated_ = given.has_value();
    return of_forward_pass_ = beta_ = given.value_or(beta_);
  }

  // What the last forward pass got, whatever has happened since.
  double ForMirror() const { return of_forward_pass_; }

  struct Step {
    Index passes;  // Backward, with this one.
    double beta;   // Before it.
  };

  Step AfterBackwardPass() {
    const Step step{++passes_, beta_};
    if (!dictated_) Shrink(1);
    return step;
  }

 private:
  template <class Number>
  static std::optional<Number> FromEnvironment(const char* name) {
    const char* text = std::getenv(name);
    if (text == nullptr || *text == '\0') return std::nullopt;
    Number value;
    ParseValue(Text("the environment variable ", name), text, AtLeast(0), value);
    return value;
  }

  void Shrink(Index steps) {
    beta_ =
        std::max(beta_ * std::pow(options_.scale, static_cast<double>(steps)), options_.beta_min);
  }

  const BetaOptions options_;
  double beta_, of_forward_pass_ = 0;
  bool dictated_ = false;
  Index passes_ = 0;
};

}  // namespace mxop
