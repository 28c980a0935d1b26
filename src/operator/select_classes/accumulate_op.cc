// grad_req="add" for a row-sparse gradient, which MXNet's own operators refuse or overwrite.
//
// mxop_ext/gluon/centres/sampling.py gives each call a leaf of its own that *writes* to the
// parameter's gradient buffer, and records this node above it. What the leaf then gets is the sum
// of the new gradient and of what the buffer holds when the backward pass reaches it.
#include "definition/operator.h"

namespace mxop {
namespace {

enum Inputs { kWeight, kAccumulated };

void InferShapes(Shapes& shapes, const NoOptions&) {
  for (ShapeSlot& input : shapes.in) shapes.out[0].IsSameAs(input);
}

std::vector<Value> AddAccumulated(Graph& graph, const NoOptions&) {
  const Value& accumulated = graph.in[kAccumulated];
  const Value sum = graph.Apply("add_n", {accumulated, graph.out_grad[0]}, {{"num_args", "2"}});
  // A sparse sum cannot be made in the memory of one of its terms.
  return {graph.Apply("_copy", {sum}), graph.ZerosLike(accumulated)};
}

OperatorSpec Accumulate() {
  return Operator("_mxop_accumulate", "Computes nothing. Pass an alias of weight as `out`.")
      .Input("weight", "Its gradient is the output's plus accumulated.")
      .Input("accumulated", "A row-sparse array of the weight's shape.")
      .Outputs({"output"})
      .Infer(InferShapes, OneFloatType)
      .Gradient(AddAccumulated);
}
MXOP_REGISTER(Accumulate);

}  // namespace
}  // namespace mxop
