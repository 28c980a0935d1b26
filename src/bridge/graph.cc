#include "definition/graph.h"

#include "bridge/abi.h"
#include "bridge/callbacks.h"

namespace mxop {

Value Graph::Apply(const std::string& op, const std::vector<Value>& inputs,
                   const Attributes& options, const Value& forward) {
  const nnvm::ObjectPtr node = abi::NewNode(op, options);
  abi::Node& view = abi::View(*node);
  view.attrs.name = name + "_backward" + (nodes_added_ == 0 ? "" : std::to_string(nodes_added_));
  ++nodes_added_;
  for (const Value& input : inputs) view.inputs.push_back(ToEntry(input));
  if (forward.node) view.control_deps.push_back(ToEntry(forward).node);
  return {node};
}

bool Graph::IsZeros(const Value& value) {
  // MXNet passes null nodes when it only wants to learn which arrays the gradient reads.
  if (value.node == nullptr) return false;
  const nnvm::Op* op = abi::View(*ToEntry(value).node).attrs.op;
  return op != nullptr && (op->name == "_zeros_without_dtype" || op->name == "zeros_like");
}

}  // namespace mxop
