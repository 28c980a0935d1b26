// The second order of MXNet's own operators. rule.h says what the rules are.
#include "bridge/repairs.h"
#include "bridge/services.h"
#include "definition/operator.h"
#include "operator/second_order/patch.h"
#include "operator/second_order/rule.h"

namespace mxop::second_order {
namespace {

constexpr const char* kWithGradient = "_mxop_with_gradient";

// The rules rely on the inputs of MXNet's backward operators, which no release promises to keep.
bool PatchApplies() { return HostRelease() == "1.9"; }

OperatorSpec PatchSecondOrder() {
  return Operator("mxop_patch_second_order",
                  R"(Raises an error unless MXNet's own operators have their second derivative.

Loading the library gives it to those of MXNet 1.9. The output is not written.)")
      .Outputs({"output"})
      .Infer(
          [](Shapes& shapes, const NoOptions&) {
            Require(PatchApplies(), "this needs MXNet 1.9, got ", HostRelease());
            shapes.out[0].Is(Shape{1});
          },
          [](Types& types, const NoOptions&) { types.out[0].Is(DType::kFloat32); });
}
MXOP_REGISTER(PatchSecondOrder);

// autograd.grad cuts its head_grads off from the graph that made them. As an input of this operator
// they stay in it: see mxop_ext/_mxnet/second_order.py.
OperatorSpec WithGradient() {
  return Operator(kWithGradient, "Computes nothing, and has only a gradient.")
      .Input("head", "Its gradient is head_grad, whatever the output's is.")
      .Input("head_grad", "Of the head's shape and type.")
      .Outputs({"output"})
      .Infer([](Shapes& shapes, const NoOptions&) { shapes.out[0].IsSameAs(shapes.in[0]); },
             [](Types& types, const NoOptions&) { types.out[0].IsSameAs(types.in[0]); });
}
MXOP_REGISTER(WithGradient);

}  // namespace

void Patch() {
  if (!PatchApplies()) return;
  MendFirstGradients();
  GiveRootsAGradientAtZero();
  AddElementwiseRules();
  AddLinearRules();
  AddReductionRules();
  AddLayerRules();
  AddNormalizationRules();
  AddRule({kWithGradient}, [](const Backward& b) { return Terms{b.in[1]}; });
  RepairLayers();
  RepairArrayOperators();
  GuardSecondPasses();
}

}  // namespace mxop::second_order
