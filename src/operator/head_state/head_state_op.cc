#include "operator/head_state/head_state.h"

#include <vector>

#include "definition/operator.h"

namespace mxop {
namespace {

// The output of the last forward pass. A node keeps it only if it has a mirror.
struct LastOutput {
  template <class Options>
  explicit LastOutput(const Options&) {}
  std::vector<char> bytes;
};

// A second run of these operators would move a state again, or draw anew. So a mirror does not
// call `compute`, but repeats its original's output.
template <class Xpu, class T, class Compute>
void ComputeOnce(const Call<Xpu, T>& call, const Compute& compute) {
  if (call.mirroring != Mirroring::kIsMirror) compute();
  if (call.mirroring == Mirroring::kNone || call.out[0].request == Request::kSkip) return;
  std::vector<char>& bytes = call.template state<LastOutput>().bytes;
  bytes.resize(ElementCount(call.out[0].shape) * sizeof(T));
  if (bytes.empty()) return;
  Launch<CopyOutput>(call, [&](auto& job) {
    job.to_host = call.mirroring == Mirroring::kHasMirror;
    job.output = call.out[0];
    job.host = bytes.data();
  });
}

template <class Options>
void OneShape(Shapes& shapes, const Options&) {
  InBothDirections([&] {
    for (ShapeSlot& input : shapes.in) shapes.out[0].IsSameAs(input);
  });
}

struct FollowOptions {
  double rate = 0;
  bool use_value = false;
};

OperatorSpec FollowOperator() {
  using Options = FollowOptions;
  enum Inputs { kState, kValue };
  return Operator<Options>("_mxop_follow",
                           R"(Returns an auxiliary state, which no optimiser touches.

In training mode it first moves the state towards a value, unless the result is not finite.)")
      .AuxiliaryState("state", "Changed in place.")
      .Input("value", "Of the state's shape.", &Options::use_value)
      .Outputs({"output"})
      .Option("rate", &Options::rate, "The value's share in the new state.", Between(0, 1))
      .Option("use_value", &Options::use_value, "Whether the input value is given.")
      .Infer(OneShape, OneFloatType)
      .Stateful<LastOutput>()
      .MirrorReadsOnlyFirstInput()
      .Forward([](const auto& call, const Options& options) {
        ComputeOnce(call, [&] {
          Launch<Follow>(call, [&](auto& job) {
            job.moves = options.use_value && call.training;
            job.rate = options.rate;
            job.state = call.in[kState];
            job.value = call.in[kValue];
            job.output = call.out[0];
          });
        });
      })
      .WithoutGradient();
}
MXOP_REGISTER(FollowOperator);

// Python's view of the mode would be frozen into a hybridized graph. This asks at each run.
OperatorSpec InTrainingOperator() {
  return Operator("_mxop_in_training", "Random draws in training mode, and zeros outside it.")
      .Input("like", "Of the same shape and type, but not random.")
      .Input("values", "The draws.")
      .Outputs({"output"})
      .Infer(OneShape, OneFloatType)
      .Stateful<LastOutput>()
      .MirrorReadsOnlyFirstInput()
      .Forward([](const auto& call, const NoOptions&) {
        ComputeOnce(call, [&] {
          Launch<InTraining>(call, [&](auto& job) {
            job.training = call.training;
            job.values = call.in[1];
            job.output = call.out[0];
          });
        });
      })
      .WithoutGradient();
}
MXOP_REGISTER(InTrainingOperator);

}  // namespace
}  // namespace mxop
