#include "bridge/recorded_gradients.h"

#include <mxnet/c_api.h>

#include <algorithm>
#include <set>

#include "bridge/abi.h"
#include "bridge/callbacks.h"
#include "bridge/record.h"
#include "bridge/stock_options.h"

namespace mxop {
namespace {

using Entries = std::vector<nnvm::NodeEntry>;

const std::string kBackward = "_backward_";
// A node has no other room for what only the moment of its recording knows. Autograd names it
// node_<number>.
const std::string kInTraining = "_in_training", kInPrediction = "_in_prediction";

std::set<const nnvm::Op*>& OperatorsWithRules() {
  static std::set<const nnvm::Op*> operators;
  return operators;
}

bool IsBackward(const std::string& op) { return op.rfind(kBackward, 0) == 0; }
std::string ForwardName(const std::string& op) {
  return IsBackward(op) ? op.substr(kBackward.size()) : op;
}

// A backward pass is a second one from the moment that it meets a backward operator. Nothing
// announces its end, but the nodes that it made go with it.
thread_local std::weak_ptr<nnvm::Node> node_of_second_pass;

bool IsInSecondPass(const nnvm::ObjectPtr& node) {
  return !node_of_second_pass.expired() && RecordOf(node) != nullptr;
}

// MXNet passes gradients without nodes when it only wants to see the form of a gradient: to learn
// which arrays a recorded call must keep, and to infer a backward operator's shapes and types.
bool IsOnlyAsking(const Entries& out_grads) {
  return out_grads.empty() || out_grads[0].node == nullptr;
}

// Only for the first of those do they have version 1. The second comes in any mode, and for
// symbols.
void NoteModeIfRecording(const nnvm::ObjectPtr& node, const Entries& out_grads) {
  if (out_grads.empty() || out_grads[0].node != nullptr || out_grads[0].version != 1) return;
  bool training = false;
  MXAutogradIsTraining(&training);
  abi::View(*node).attrs.name += training ? kInTraining : kInPrediction;
}

bool RanIn(const std::string& mode, const nnvm::ObjectPtr& node) {
  return abi::View(*node).attrs.name.find(mode) != std::string::npos;
}

template <class Wrapper>
void WrapGradient(const nnvm::Op& op, Wrapper wrapper) {
  abi::WrapCallback<nnvm::FGradient>(op, "FGradient", wrapper);
}

bool IsZeros(const nnvm::NodeEntry& entry) { return Graph::IsZeros(ToValue(entry)); }

Graph GraphAt(const nnvm::ObjectPtr& node, const Entries& out_grads) {
  Graph graph;
  graph.name = abi::View(*node).attrs.name;
  graph.attributes = abi::Items(abi::View(*node).attrs.dict);
  for (const nnvm::NodeEntry& input : abi::View(*node).inputs) graph.in.push_back(ToValue(input));
  for (std::uint32_t i = 0; i < out_grads.size(); ++i) {
    graph.out.push_back({node, i});
    graph.out_grad.push_back(ToValue(out_grads[i]));
  }
  return graph;
}

RecordedCall CallAt(const nnvm::ObjectPtr& node, const Entries& out_grads) {
  const auto info = [](const Value& value) {
    const Record* record = RecordOf(ToEntry(value).node);
    Require(record != nullptr,
            "an earlier backward pass has freed a part of this graph. Give it "
            "retain_graph=True, or call backward once on the sum of the losses");
    const mxnet::NDArray& array = record->outputs.at(value.index);
    return ArrayInfo{{array.shape().begin(), array.shape().end()}, DType(array.dtype())};
  };
  RecordedCall call{GraphAt(node, out_grads), abi::View(*node).attrs.op->name, {}, {}};
  std::transform(call.in.begin(), call.in.end(), std::back_inserter(call.in_info), info);
  std::transform(call.out.begin(), call.out.end(), std::back_inserter(call.out_info), info);
  return call;
}

// Whether autograd adds to a dense gradient for this input.
bool Accumulates(const Value& input) {
  const Record* record = RecordOf(ToEntry(input).node);
  return record != nullptr && record->grad_req == mxnet::kAddTo &&
         record->out_grads.at(0).storage_type() == mxnet::kDefaultStorage;
}

Entries AddedSeparately(Graph& graph, Entries in_grads) {
  for (std::size_t i = 0; i < in_grads.size(); ++i) {
    if (!Accumulates(graph.in.at(i)) || IsZeros(in_grads[i])) continue;
    in_grads[i] = ToEntry(graph.Scale(ToValue(in_grads[i]), 1));
  }
  return in_grads;
}

// The gradient of any operator in a second backward pass.
Entries Guarded(const nnvm::FGradient& gradient, const nnvm::ObjectPtr& node, Entries out_grads) {
  Graph graph = GraphAt(node, out_grads);
  // Many rules have zeros for an input. Most of MXNet's layers would multiply them out, and
  // zeros_like crashes if it runs on an array that autograd has let go. So zeros are passed on
  // without being computed, down to the variables, which are always there.
  if (std::all_of(out_grads.begin(), out_grads.end(), IsZeros)) {
    Entries in_grads;
    for (const Value& input : graph.in) in_grads.push_back(ToEntry(graph.ZerosLike(input)));
    return in_grads;
  }
  for (nnvm::NodeEntry& out_grad : out_grads) {  // What MXNet has for an output that nothing used.
    if (IsZeros(out_grad)) out_grad = ToEntry(graph.Apply("_zeros_without_dtype", {}));
  }
  // A rule may end in any operator, and not every forward one can add to its output.
  return AddedSeparately(graph, gradient(node, out_grads));
}

}  // namespace

void SetGradient(const std::string& op, RecordedGradient rule) {
  const auto gradient = [=](const nnvm::ObjectPtr& node, const Entries& out_grads) {
    NoteModeIfRecording(node, out_grads);
    if (IsOnlyAsking(out_grads)) return abi::View(*node).inputs;  // The call keeps all of them.
    return NamingErrors(ForwardName(op), [&] {
      Require(RanIn(kInTraining, node) || RanIn(kInPrediction, node),
              "a second order needs a first gradient that autograd recorded after mxop_ext was "
              "loaded");
      RecordedCall call = CallAt(node, out_grads);
      const std::vector<Value> values = rule(call);
      Entries in_grads;
      for (std::size_t i = 0; i < call.in.size(); ++i) {
        in_grads.push_back(ToEntry(values.at(i).node ? values[i] : call.ZerosLike(call.in[i])));
      }
      return in_grads;
    });
  };
  abi::SetCallback<nnvm::FGradient>(*nnvm::Op::Get(op), "FGradient", gradient);
  OperatorsWithRules().insert(nnvm::Op::Get(op));
}

void ReplaceGradient(const std::string& op, std::function<std::vector<Value>(Graph&)> rule) {
  const auto gradient = [rule](const nnvm::ObjectPtr& node, const Entries& out_grads) {
    Graph graph = GraphAt(node, out_grads);
    Entries in_grads;
    for (const Value& value : rule(graph)) in_grads.push_back(ToEntry(value));
    return in_grads;
  };
  abi::SetCallback<nnvm::FGradient>(*nnvm::Op::Get(op), "FGradient", gradient);
}

void ChangeBackwardInput(const std::string& op, std::size_t place,
                         std::function<Value(Graph&, const Value&)> change) {
  WrapGradient(*nnvm::Op::Get(op),
               [=](const auto& original, const nnvm::ObjectPtr& node, const Entries& out_grads) {
                 const Entries in_grads = original(node, out_grads);
                 if (IsOnlyAsking(out_grads) || IsZeros(in_grads[0])) return in_grads;
                 Graph graph = GraphAt(node, out_grads);
                 graph.name += "_input";
                 nnvm::NodeEntry& input = abi::View(*in_grads[0].node).inputs.at(place);
                 input = ToEntry(change(graph, ToValue(input)));
                 return in_grads;
               });
}

void AddGradientSeparately(const std::string& op) {
  WrapGradient(*nnvm::Op::Get(op),
               [](const auto& original, const nnvm::ObjectPtr& node, const Entries& out_grads) {
                 if (IsOnlyAsking(out_grads)) return original(node, out_grads);
                 Graph graph = GraphAt(node, out_grads);
                 return AddedSeparately(graph, original(node, out_grads));
               });
}

Origin OriginOf(const Value& value) {
  const nnvm::ObjectPtr node = ToEntry(value).node;
  const nnvm::Op* op = abi::View(*node).attrs.op;
  if (op == nullptr) return {};
  Graph graph = GraphAt(node, {});
  return {op->name, std::move(graph.attributes), std::move(graph.in)};
}

void AmendGradient(const std::string& op, RecordedGradient rule) {
  WrapGradient(*nnvm::Op::Get(op),
               [rule](const auto& original, const nnvm::ObjectPtr& node, const Entries& out_grads) {
                 Entries in_grads = original(node, out_grads);
                 if (IsOnlyAsking(out_grads) || !IsInSecondPass(node)) return in_grads;
                 RecordedCall call = CallAt(node, out_grads);
                 const std::vector<Value> added = NamingErrors(call.op, [&] { return rule(call); });
                 for (std::size_t i = 0; i < in_grads.size(); ++i) {
                   if (!added.at(i).node) continue;
                   in_grads[i] = ToEntry(call.Add(ToValue(in_grads[i]), added[i]));
                 }
                 return in_grads;
               });
}

// MXNet asks for this only where there is no forward node, which is never so in a first pass.
void GiveOutputsTheShapesOfOperands(const std::string& op_name) {
  const nnvm::Op* op = nnvm::Op::Get(op_name);
  if (nnvm::Op::GetAttr<mxnet::FInferShape>("FInferShape").count(op)) return;
  const auto infer = [](const nnvm::NodeAttrs&, mxnet::ShapeVector* in, mxnet::ShapeVector* out) {
    for (std::size_t i = 0; i < out->size(); ++i) (*out)[i] = in->at(i + 1);
    return std::all_of(in->begin(), in->end(),
                       [](const auto& shape) { return mxnet::shape_is_known(shape); });
  };
  abi::SetCallback<mxnet::FInferShape>(*op, "FInferShape", infer);
}

void AddOptions(const Value& output, const Attributes& options) {
  abi::NodeAttrs& attrs = abi::View(*ToEntry(output).node).attrs;
  const Attributes all = StockOptions(abi::Items(attrs.dict)).OptionsWith(options);
  attrs.parsed = abi::View(*abi::NewNode(attrs.op->name, all)).attrs.parsed;
}

void NoteModes(const std::string& op) {
  WrapGradient(*nnvm::Op::Get(op),
               [](const auto& original, const nnvm::ObjectPtr& node, const Entries& out_grads) {
                 NoteModeIfRecording(node, out_grads);
                 return original(node, out_grads);
               });
}

bool RanInPrediction(const Value& output) { return RanIn(kInPrediction, ToEntry(output).node); }

Value WithoutProbes(Value output) {
  while (output.node != nullptr) {
    const abi::Node& view = abi::View(*ToEntry(output).node);
    if (view.attrs.op != nnvm::Op::Get("elemwise_add")) break;
    output = ToValue(view.inputs[0]);
  }
  return output;
}

bool LacksForwardNode(const Value& value) {
  const abi::Node& view = abi::View(*ToEntry(value).node);
  return view.control_deps.empty() &&
         nnvm::Op::GetAttr<bool>("TIsBackward").get(view.attrs.op, false);
}

void GuardSecondPasses() {
  const auto& gradients = nnvm::Op::GetAttr<nnvm::FGradient>("FGradient");
  for (const nnvm::Op* op : dmlc::Registry<nnvm::Op>::List()) {
    if (!gradients.count(op)) continue;
    const bool starts = IsBackward(op->name) || OperatorsWithRules().count(op) != 0;
    WrapGradient(*op, [starts](const auto& original, const nnvm::ObjectPtr& node,
                               const Entries& out_grads) {
      if (IsOnlyAsking(out_grads)) return original(node, out_grads);
      if (starts && node_of_second_pass.expired()) node_of_second_pass = out_grads[0].node;
      return IsInSecondPass(node) ? Guarded(original, node, out_grads) : original(node, out_grads);
    });
  }
}

}  // namespace mxop
