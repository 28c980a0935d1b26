#include "operator/inv/inv_op.h"
#include "definition/operator.h"

namespace mxop {
namespace {

using Options = SingularOptions;

void InferShapes(Shapes& shapes, const Options&) {
  Dim n{"n"};
  SameMatrices(shapes, n, n);
}

const auto kForward = [](const auto& call, const Options& options) {
  RunElimination(call, options, [&](auto& job) {
    job.inverts = true;
    job.result = call.out[0];
  });
};

const auto kBackward = [](const auto& call, const Options&) {
  Launch<InvBackward>(call, [&](auto& job) {
    job.inverse_grad = call.out_grad[0];
    job.inverse = call.out[0];
    job.a_grad = call.in_grad[0];
  });
};

std::vector<Value> SecondOrder(Graph& g, const Options&) {
  const Value &y_grad = g.in[0], &y = g.in[1], minus_h = g.Scale(g.out_grad[0], -1);
  const Value hy = g.Product(minus_h, y), yh = g.Product(y, minus_h);
  return {g.Product(y, hy),
          g.Add(g.Product(y_grad, Transposed(hy)), g.Product(Transposed(yh), y_grad))};
}

OperatorSpec Inv() {
  return WithSingularOptions(
             Operator<Options>("mxop_inv", "The inverse of each matrix, with partial pivoting."))
      .Input("a", "Square matrices, of shape (..., n, n).")
      .Outputs({"output"})
      .Infer(InferShapes, OneFloatType)
      .Forward(kForward)
      .Backward({OutGrad(0), Out(0)}, {InGrad(0)}, kBackward)
      .BackwardGradient(SecondOrder);
}
MXOP_REGISTER(Inv);

}  // namespace
}  // namespace mxop
