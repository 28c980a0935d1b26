// Entry points for mxop_ext/_mxnet/second_order.py, which cannot edit what autograd has recorded.
#include <mxnet/c_api.h>

#include <set>
#include <vector>

#include "bridge/abi.h"
#include "bridge/record.h"
#include "bridge/recorded_gradients.h"

namespace mxop {
namespace {

// It has no node if the array is not in a graph.
nnvm::NodeEntry EntryOf(NDArrayHandle array) {
  SymbolHandle symbol = nullptr;
  return MXAutogradGetSymbol(array, &symbol) == 0 ? abi::TakeEntry(symbol) : nnvm::NodeEntry();
}

// The nodes on the way to an array, each once.
std::vector<nnvm::ObjectPtr> NodesBefore(NDArrayHandle head) {
  std::vector<nnvm::ObjectPtr> nodes;
  std::set<nnvm::Node*> seen = {nullptr};
  const auto add = [&](const nnvm::NodeEntry& entry) {
    if (seen.insert(entry.node.get()).second) nodes.push_back(entry.node);
  };
  add(EntryOf(head));
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    for (const nnvm::NodeEntry& input : abi::View(*nodes[i]).inputs) add(input);
  }
  return nodes;
}

// Points an input at a copy of its array, unless it is more than a constant.
void Snapshot(nnvm::NodeEntry& input) {
  const abi::Node& source = abi::View(*input.node);
  const Record* record = RecordOf(input.node);
  if (source.attrs.op || record == nullptr || record->grad_req != mxnet::kNullOp) return;
  SymbolHandle variable = nullptr;
  if (MXSymbolCreateVariable("snapshot", &variable) != 0) return;
  const nnvm::NodeEntry snapshot = abi::TakeEntry(variable);
  abi::View(*snapshot.node).info = source.info;
  const mxnet::NDArray copy = record->outputs.at(0).Copy(record->ctx);
  RecordOf(snapshot.node)->outputs[0] = copy;  // With a move, GCC warns inside MXNet's header.
  input = snapshot;
}

}  // namespace

// Makes every call on the way to `head` read `to`, which is made of `from` and has its values.
extern "C" void mxop_reroute(NDArrayHandle head, NDArrayHandle from, NDArrayHandle to) {
  const nnvm::NodeEntry old = EntryOf(from), replacement = EntryOf(to);
  RecordOf(replacement.node)->outputs.at(0) = RecordOf(old.node)->outputs.at(old.index);
  for (const nnvm::ObjectPtr& node : NodesBefore(head)) {
    if (node == replacement.node) continue;
    for (nnvm::NodeEntry& input : abi::View(*node).inputs) {
      if (input.node == old.node && input.index == old.index) input = replacement;
    }
  }
}

// Gives each BatchNorm that ran in prediction, on the way to `head`, a copy of its statistics. A
// call of the same layer in training may move them between the first backward pass and the second.
extern "C" void mxop_freeze_statistics(NDArrayHandle head) {
  constexpr int kMovingMean = 3, kMovingVariance = 4;
  const nnvm::Op* batch_norm = nnvm::Op::Get("BatchNorm");
  for (const nnvm::ObjectPtr& node : NodesBefore(head)) {
    abi::Node& view = abi::View(*node);
    if (view.attrs.op != batch_norm || view.inputs.empty() || !RanInPrediction({node})) continue;
    Snapshot(view.inputs[kMovingMean]);
    Snapshot(view.inputs[kMovingVariance]);
  }
}

}  // namespace mxop
