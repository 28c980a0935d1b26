#include "operator/update/update.h"

#include "definition/operator.h"

namespace mxop {
namespace {

using Options = UpdateOptions;
enum Inputs { kGrad, kWeight, kMean, kVariance };

void InferShapes(Shapes& shapes, const Options& options) {
  Require(options.momentum || !options.beta2, "beta2 needs a momentum, got None");
  InBothDirections([&] {
    for (ShapeSlot& input : shapes.in) input.IsSameAs(shapes.in[kWeight]);
  });
  shapes.out[0].Is(Shape{1});
}

template <class T>
void Update(const Call<cpu, T>& call, const Options& options) {
  Launch<UpdateWeight>(call, [&](auto& job) {
    job = {options, call.in[kGrad], call.in[kWeight], call.in[kMean], call.in[kVariance]};
  });
}

template <class T>
void Update(const Call<gpu, T>&, const Options&) {
  Fail("the arrays must be on the CPU, got a GPU");
}

OperatorSpec UpdateOperator() {
  return Operator<Options>("_mxop_update", "A step of SGD or Adam, in place. The output is unused.")
      .Input("grad", "The weight's gradient.")
      .AuxiliaryState("weight", "Changed in place, like the next two.")
      .AuxiliaryState("mean", "SGD's momentum, or Adam's mean.", &Options::momentum)
      .AuxiliaryState("variance", "Adam's.", &Options::beta2)
      .Outputs({"unused"})
      .Option("lr", &Options::lr, "The learning rate, with Adam's correction for its first steps.")
      .Option("wd", &Options::wd, "The weight decay.")
      .Option("rescale_grad", &Options::rescale_grad, "Multiplies the gradient.")
      .Option("clip_gradient", &Options::clip_gradient, "Limits each of its elements.", Above(0))
      .Option("momentum", &Options::momentum, "SGD's, or Adam's beta1.")
      .Option("beta2", &Options::beta2, "Adam's. Without it, the step is SGD's.")
      .Option("epsilon", &Options::epsilon, "Adam's.")
      .Infer(InferShapes, OneFloatType)
      .Forward([](const auto& call, const Options& options) { Update(call, options); })
      .WithoutGradient();
}
MXOP_REGISTER(UpdateOperator);

}  // namespace
}  // namespace mxop
