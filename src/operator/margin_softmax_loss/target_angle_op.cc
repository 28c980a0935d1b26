#include "operator/margin_softmax_loss/options_op.h"
#include "operator/margin_softmax_loss/target_angle.h"

namespace mxop {
namespace {

using Options = MarginSoftmaxOptions;
constexpr std::size_t kLabel = kWeight + 1;

void InferShapes(Shapes& shapes, const Options& options) {
  Dim batch{"batch"};
  InBothDirections([&] {
    InferMatrixShapes(shapes, options, batch);
    shapes.in[kLabel].Is({&batch});
    shapes.out[0].Is({&batch});
  });
}

void InferTypes(Types& types, const Options& options) {
  InferMatrixTypes(types, options);
  types.in[kLabel].IsOneOf(kLabelTypes);
  types.in[kLabel].DefaultsTo(types.out[0].type());
}

const auto kForward = [](const auto& call, const Options& options) {
  Launch<TargetAngles>(call, [&](auto& job) {
    FillMatrices(job, call, options);
    job.label = call.in[kLabel];
    job.angles = call.out[0];
  });
};

OperatorSpec TargetAngleOperator() {
  const Operator<Options> op("_mxop_target_angle",
                             "Each row's angle to its class, or 0 if the weight does not hold it.");
  return AsShard(WithLabel(WithMatrices(op)))
      .Outputs({"output"})
      .Infer(InferShapes, InferTypes)
      .Forward(kForward)
      .WithoutGradient();
}
MXOP_REGISTER(TargetAngleOperator);

}  // namespace
}  // namespace mxop
