// An entry point for python/mxop_ext/second_order.py: Python cannot edit what autograd recorded.
#include <mxnet/c_api.h>
#include <mxnet/imperative.h>
#include <nnvm/symbolic.h>

#include <set>
#include <vector>

#include "host/abi.h"

namespace {

// It has no node if the array is not in a graph.
nnvm::NodeEntry EntryOf(NDArrayHandle array) {
  SymbolHandle symbol = nullptr;
  if (MXAutogradGetSymbol(array, &symbol) != 0) return {};
  const nnvm::NodeEntry entry = static_cast<nnvm::Symbol*>(symbol)->outputs.at(0);
  MXSymbolFree(symbol);
  return entry;
}

mxnet::NDArray& SavedArray(const nnvm::NodeEntry& entry) {
  dmlc::any& info = mxop::abi::View(*entry.node).info;
  return dmlc::get<mxnet::Imperative::AGInfo>(info).outputs.at(entry.index);
}

}  // namespace

// Makes every recorded call on the way to `head` read `to` where it read `from`. The two must have
// the same values.
extern "C" void mxop_reroute(NDArrayHandle head, NDArrayHandle from, NDArrayHandle to) {
  const nnvm::NodeEntry start = EntryOf(head), old = EntryOf(from), replacement = EntryOf(to);
  if (start.node == nullptr) return;  // The backward pass reports that.
  SavedArray(replacement) = SavedArray(old);
  std::set<nnvm::Node*> seen = {replacement.node.get()};
  std::vector<nnvm::Node*> waiting = {start.node.get()};
  while (!waiting.empty()) {
    nnvm::Node* node = waiting.back();
    waiting.pop_back();
    if (!seen.insert(node).second) continue;
    for (nnvm::NodeEntry& input : mxop::abi::View(*node).inputs) {
      if (input.node == old.node && input.index == old.index) input = replacement;
      waiting.push_back(input.node.get());
    }
  }
}
