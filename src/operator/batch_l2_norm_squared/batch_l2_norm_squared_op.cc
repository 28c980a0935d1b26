#include "definition/operator.h"
#include "operator/batch_l2_norm_squared/batch_l2_norm_squared.h"

namespace mxop {
namespace {

void InferShapes(Shapes& shapes, const NoOptions&) {
  const std::optional<Shape>& x = shapes.in[0].shape();
  if (!x) return;
  if (x->size() < 2) Fail("x must have at least two axes, got ", ToText(*x));
  shapes.out[0].Is(Shape{x->front()});
}

Array AsRows(const Array& array) {
  return array.Reshaped(
      {array.shape[0], ElementCount(Shape(array.shape.begin() + 1, array.shape.end()))});
}

const auto kForward = [](const auto& call, const NoOptions&) {
  Launch<SquaredNormForward>(call, [&](auto& job) {
    job.x = AsRows(call.in[0]);
    job.y = call.out[0];
  });
};

const auto kBackward = [](const auto& call, const NoOptions&) {
  Launch<SquaredNormBackward>(call, [&](auto& job) {
    job.y_grad = call.out_grad[0];
    job.x = AsRows(call.in[0]);
    job.x_grad = AsRows(call.in_grad[0]);
  });
};

std::vector<Value> SecondOrder(Graph& graph, const NoOptions&) {
  const Value &y_grad = graph.in[0], &x = graph.in[1], &h = graph.out_grad[0];
  const Value dots = graph.Apply("sum", {graph.Multiply(h, x)}, {{"axis", "0"}, {"exclude", "1"}});
  return {graph.Scale(dots, 2), graph.Apply("_backward_mxop_batch_l2_norm_squared", {y_grad, h})};
}

OperatorSpec BatchL2NormSquared() {
  return Operator("mxop_batch_l2_norm_squared", "The sum of squares over all axes but the first.")
      .Input("x", "An array of at least two axes.")
      .Outputs({"output"})
      .Infer(InferShapes, OneFloatType)
      .Forward(kForward)
      .Backward({OutGrad(0), In(0)}, {InGrad(0)}, kBackward)
      .BackwardGradient(SecondOrder);
}
MXOP_REGISTER(BatchL2NormSquared);

// For the norm of a gradient. Python would have to wait to learn how many rows a sparse one has.
OperatorSpec SumOfSquares() {
  return Operator("_mxop_sum_of_squares", "The sum of all squares, of shape (1,).")
      .Input("x", "A dense or sparse array.")
      .ReadsStoredValues()
      .Outputs({"output"})
      .Infer([](Shapes& shapes, const NoOptions&) { shapes.out[0].Is(Shape{1}); }, OneFloatType)
      .Forward([](const auto& call, const NoOptions&) {
        Launch<SquaredNormForward>(call, [&](auto& job) {
          job.x = call.in[0].Reshaped({1, ElementCount(call.in[0].shape)});
          job.y = call.out[0];
        });
      })
      .WithoutGradient();
}
MXOP_REGISTER(SumOfSquares);

}  // namespace
}  // namespace mxop
