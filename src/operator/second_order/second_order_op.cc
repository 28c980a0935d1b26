// The switch for the second order of MXNet's own operators. rule.h says what the rules are.
#include <mutex>

#include "bridge/repairs.h"
#include "bridge/services.h"
#include "definition/operator.h"
#include "operator/second_order/rule.h"

namespace mxop::second_order {
namespace {

constexpr const char* kWithGradient = "_mxop_with_gradient";

void AddAllRules() {
  MendFirstGradients();
  AddElementwiseRules();
  AddLinearRules();
  AddReductionRules();
  AddLayerRules();
  AddNormalizationRules();
  AddRule({kWithGradient}, [](const Backward& b) { return Terms{b.in[1]}; });
  RepairBackwardOperators();
  GuardSecondPasses();
}

// It is an operator because every language can call one. It does its work in shape inference, which
// runs on the caller's thread, before the call returns.
void PatchAndInferShapes(Shapes& shapes, const NoOptions&) {
  // The rules rely on the inputs of MXNet's backward operators, which no release promises to keep.
  Require(HostRelease() == "1.9", "this needs MXNet 1.9, got ", HostRelease());
  static std::once_flag patched;
  std::call_once(patched, AddAllRules);
  shapes.out[0].Is(Shape{1});
}

OperatorSpec PatchSecondOrder() {
  return Operator("mxop_patch_second_order",
                  R"(Gives MXNet's own operators a second derivative, for the rest of the process.

Later calls do nothing. The output is not written.)")
      .Outputs({"output"})
      .Infer(PatchAndInferShapes,
             [](Types& types, const NoOptions&) { types.out[0].Is(DType::kFloat32); });
}
MXOP_REGISTER(PatchSecondOrder);

// autograd.grad cuts its head_grads off from the graph that made them. As an input of this operator
// they stay in it: see python/mxop_ext/second_order.py.
OperatorSpec WithGradient() {
  return Operator(kWithGradient, "Computes nothing. It has its gradient after the patch.")
      .Input("head", "Its gradient is head_grad, whatever the output's is.")
      .Input("head_grad", "Of the head's shape and type.")
      .Outputs({"output"})
      .Infer([](Shapes& shapes, const NoOptions&) { shapes.out[0].IsSameAs(shapes.in[0]); },
             [](Types& types, const NoOptions&) { types.out[0].IsSameAs(types.in[0]); });
}
MXOP_REGISTER(WithGradient);

}  // namespace
}  // namespace mxop::second_order
