// The callbacks through which MXNet drives the forward or the backward pass of an operator.
//
// MXNet sees flat lists of inputs and outputs. A Pass translates between those and the Roles in
// which the operator is written.
#pragma once

#include <mxnet/op_attr_types.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bridge/states.h"
#include "definition/spec.h"

namespace mxop {

class Pass {
 public:
  Pass(std::shared_ptr<const OperatorSpec> op, const PassSpec& pass)
      : op_(std::move(op)), pass_(pass) {}

  void ParseAttributes(nnvm::NodeAttrs* attrs) const;

  std::uint32_t InputCount(const nnvm::NodeAttrs& attrs) const;
  std::uint32_t OutputCount(const nnvm::NodeAttrs& attrs) const;
  std::uint32_t VisibleOutputCount(const nnvm::NodeAttrs& attrs) const;
  std::vector<std::string> InputNames(const nnvm::NodeAttrs& attrs) const;
  std::vector<std::string> OutputNames(const nnvm::NodeAttrs& attrs) const;
  std::vector<std::uint32_t> MutatedInputs(const nnvm::NodeAttrs& attrs) const;

  bool InferShapes(const nnvm::NodeAttrs& attrs, mxnet::ShapeVector* in,
                   mxnet::ShapeVector* out) const;
  bool InferTypes(const nnvm::NodeAttrs& attrs, std::vector<int>* in, std::vector<int>* out) const;

  void Compute(const nnvm::NodeAttrs& attrs, const mxnet::OpContext& context,
               const std::vector<mxnet::TBlob>& in, const std::vector<mxnet::OpReqType>& req,
               const std::vector<mxnet::TBlob>& out) const;

  // In place of Compute, for an operator with a state.
  mxnet::OpStatePtr CreateState(const nnvm::NodeAttrs& attrs, mxnet::Context device,
                                const mxnet::ShapeVector&, const std::vector<int>&) const;
  void ComputeWithState(const mxnet::OpStatePtr& state, const mxnet::OpContext& context,
                        const std::vector<mxnet::TBlob>& in,
                        const std::vector<mxnet::OpReqType>& req,
                        const std::vector<mxnet::TBlob>& out) const;

  std::vector<nnvm::NodeEntry> Gradient(const nnvm::ObjectPtr& node,
                                        const std::vector<nnvm::NodeEntry>& out_grads) const;

 private:
  struct Parsed {
    std::any options;
    std::vector<Role> reads, writes;  // Without the absent ones.
  };

  // What a node keeps in its `parsed` attribute.
  struct OnNode {
    std::shared_ptr<const Parsed> parsed;  // Copies of the node share it.
    std::optional<NodeCopy> copy;          // For a stateful operator.
  };

  // What MXNet keeps for a stateful node. Its callbacks get no attributes.
  struct State {
    std::any options;
    std::shared_ptr<SharedState> shared;
    bool is_mirror;
  };

  Parsed Parse(const nnvm::NodeAttrs& attrs) const;
  Parsed WithRoles(std::any options, const Attributes& attributes) const;
  // Outside NumPy mode MXNet takes a scalar's shape, or a size of 0, for unknown. Inference then
  // fills it in, although the array stays as it is.
  void RecheckShapes(const Parsed& parsed, const std::vector<mxnet::TBlob>& in) const;
  // MXNet compares only the kinds of the inputs' devices.
  void RequireOneDevice(const Parsed& parsed, mxnet::Context device,
                        const std::vector<mxnet::TBlob>& in,
                        const std::vector<mxnet::OpReqType>& req,
                        const std::vector<mxnet::TBlob>& out) const;
  void Run(const Parsed& parsed, const State* state, bool may_be_recorded,
           const mxnet::OpContext& context, const std::vector<mxnet::TBlob>& in,
           const std::vector<mxnet::OpReqType>& req, const std::vector<mxnet::TBlob>& out) const;
  std::shared_ptr<const Parsed> ParsedOf(const nnvm::NodeAttrs& attrs) const;
  std::vector<std::string> Names(const std::vector<Role>& roles) const;
  std::vector<Value> ApplyBackwardPass(Graph& graph, const std::any& options) const;

  template <class Slot, class Raw>
  bool Infer(const nnvm::NodeAttrs& attrs, std::vector<Raw>& in, std::vector<Raw>& out) const;

  std::shared_ptr<const OperatorSpec> op_;
  const PassSpec& pass_;
};

}  // namespace mxop
