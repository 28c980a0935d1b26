// Gives gradients to operators that MXNet has already registered, for calls that autograd recorded.
//
// Under create_graph, autograd records each backward operator as it runs, and only a second
// backward pass asks for that operator's gradient. So only ReplaceGradient,
// ChangeBackwardInput and AddGradientSeparately touch first derivatives.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "definition/graph.h"
#include "definition/inference.h"

namespace mxop {

struct ArrayInfo {
  Shape shape;
  DType type;
};

// Unlike a symbol, a recorded call knows its arrays' shapes and types.
//
// A rule may read the inputs but not the outputs, which MXNet leaves unwritten if nobody wants
// them. It must not apply an operator that makes a state, such as Pad or SwapAxis: autograd has
// room for the states of recorded calls only, and would write past its end.
struct RecordedCall : Graph {
  std::string op;
  std::vector<ArrayInfo> in_info, out_info;
};

// Returns a gradient for each input. A Value without a node is zero.
using RecordedGradient = std::function<std::vector<Value>(RecordedCall&)>;

// Replaces any gradient that the operator has.
void SetGradient(const std::string& op, RecordedGradient rule);

// The same for a rule that needs no recorded call, and so serves symbols too.
void ReplaceGradient(const std::string& op, std::function<std::vector<Value>(Graph&)> rule);

// Keeps a forward operator's gradient, but its backward operator reads `change(graph, input)` in
// the place of one input.
void ChangeBackwardInput(const std::string& op, std::size_t place,
                         std::function<Value(Graph&, const Value&)> change);

// Where autograd adds an operator's gradient to a variable's, a further operator does the adding.
void AddGradientSeparately(const std::string& op);

// The call that made a value. For a variable, all is empty.
struct Origin {
  std::string op;
  Attributes attributes;
  std::vector<Value> in;
};
Origin OriginOf(const Value& value);

// For a forward operator: in a second pass, the rule's gradient is added to its own.
void AmendGradient(const std::string& op, RecordedGradient rule);

// Lets a backward operator with the inputs (dy, a, b, ...) run without a forward node.
void GiveOutputsTheShapesOfOperands(const std::string& op);

// Adds to the options with which later passes differentiate the recorded call that made `output`.
void AddOptions(const Value& output, const Attributes& options);

// Has autograd remember which calls of the operator it recorded outside training.
void NoteModes(const std::string& op);

// Known for the outputs of such an operator, and of one with a rule.
bool RanInPrediction(const Value& output);

// A layer's output, without the zeros that autograd.grad adds to differentiate by it.
Value WithoutProbes(Value output);

// Whether the value comes straight from one of MXNet's backward operators that has no forward node.
// In a sum of eight gradients or more, MXNet would mistake the term before it for that node.
bool LacksForwardNode(const Value& value);

// Wraps the gradients of all operators, to keep a second backward pass clear of MXNet's faults.
// Call it after the rules are set.
void GuardSecondPasses();

}  // namespace mxop
