#include "operator/inv/inv_op.h"
#include "operator/solve/system_op.h"

namespace mxop {
namespace {

using Options = SingularOptions;

void InferShapes(Shapes& shapes, const Options&) {
  Dim n{"n"};
  const auto known = InferSystem(shapes, n, n);
  if (!known) return;
  shapes.out[kFirstFactor].Is(WithMatrix(known->first, n.size, n.size));
  shapes.out[kSecondFactor].Is(WithMatrix(known->first, 1, n.size));
}

const auto kForward = [](const auto& call, const Options& options) {
  Systems systems(call, Factors::kLu);
  systems.Keep({kFirstFactor, kSecondFactor});
  RunElimination(call, options, [&](auto& job) {
    job.result = systems.out[kFirstFactor];
    job.order = systems.out[kSecondFactor];
  });
  systems.Forward();
};

const auto kBackward = [](const auto& call, const Options&) {
  Systems(call, Factors::kLu).Backward();
};

// See solve.h.
std::vector<Value> SecondOrder(Graph& g, const Options&) {
  const Value &a = g.in[1], &b = g.in[2], &lu = g.in[4], &order = g.in[5];
  const Value x_grad = AsColumns(g, g.in[0], b), x = AsColumns(g, g.in[3], b);
  const Value minus_h = g.Scale(g.OutGradLike(kA, a), -1),
              j = AsColumns(g, g.OutGradLike(kB, b), b);
  // With the shape of X in B's place, the gradient of B is summed over no axis.
  const auto backward = [&](const Value& solution, std::uint32_t input) {
    const Value node = g.Apply("_backward_mxop_solve", {x_grad, a, x, solution, lu, order});
    return Value{node.node, input};
  };
  const Value p = backward(x, kB);
  const Value v2 = g.Apply("mxop_solve", {a, g.Add(j, g.Product(minus_h, x))}, AlreadyTested());
  return {ShapedLike(g, v2, g.in[0]),
          backward(v2, kA),
          g.ZerosLike(b),
          ShapedLike(g, g.Product(Transposed(minus_h), p), g.in[3]),
          g.ZerosLike(lu),
          g.ZerosLike(order)};
}

OperatorSpec Solve() {
  const Operator<Options> op("mxop_solve", R"(The x with a x = b, as numpy.linalg.solve gives it.

Batch axes broadcast, and a b with one axis is a vector.)");
  return WithSingularOptions(op)
      .Input("a", "Square matrices, of shape (..., n, n).")
      .Input("b", "The right sides, of shape (..., n, k) or (n,).")
      .Outputs({"output", "lu", "row_order"})
      .Infer(InferShapes, OneFloatType)
      .Forward(kForward)
      .Backward({OutGrad(kX), In(kA), In(kB), Out(kX), Out(kFirstFactor), Out(kSecondFactor)},
                {InGrad(kA), InGrad(kB)}, kBackward)
      .BackwardGradient(SecondOrder);
}
MXOP_REGISTER(Solve);

// A graph is built before it knows whether b is a vector.
OperatorSpec ColumnsLike() {
  const auto infer_shapes = [](Shapes& shapes, const NoOptions&) {
    if (!shapes.in[0].shape() || !shapes.in[1].shape()) return;
    Shape shape = *shapes.in[0].shape();
    if (shapes.in[1].shape()->size() == 1) shape.push_back(1);
    shapes.out[0].Is(shape);
  };
  return Operator("_mxop_as_columns", "A copy of data, with one more axis of 1 if b is a vector.")
      .Input("data", "Any array.")
      .Input("b", "Only the number of its axes counts.")
      .Outputs({"output"})
      .Infer(infer_shapes, OneFloatType)
      .Forward([](const auto& call, const NoOptions&) { Copy(call, call.in[0], call.out[0]); })
      .Backward(
          {OutGrad(0), In(0), In(1)}, {InGrad(0)},
          [](const auto& call, const NoOptions&) { Copy(call, call.out_grad[0], call.in_grad[0]); })
      .BackwardGradient([](Graph& g, const NoOptions&) {
        return std::vector{AsColumns(g, g.out_grad[0], g.in[2]), g.ZerosLike(g.in[1]),
                           g.ZerosLike(g.in[2])};
      });
}
MXOP_REGISTER(ColumnsLike);

}  // namespace
}  // namespace mxop
