// Enters operators into MXNet's registry.
#include <algorithm>

#include "bridge/abi.h"
#include "bridge/callbacks.h"
#include "bridge/pass.h"
#include "bridge/services.h"

namespace mxop {
namespace {

// Makes a method of a Pass into a callback whose errors name the operator.
template <class R, class... A>
std::function<R(A...)> Bind(const Pass& pass, const std::string& name,
                            R (Pass::*method)(A...) const) {
  return [=](A... args) { return NamingErrors(name, [&] { return (pass.*method)(args...); }); };
}

// For an operator that only has a gradient. MXNet would otherwise make its sparse inputs dense.
void LeaveArraysAlone(const nnvm::Op& op, const std::string& device) {
  const auto infer_storage = [](const nnvm::NodeAttrs&, int, mxnet::DispatchMode* mode,
                                std::vector<int>*, std::vector<int>* outputs) {
    *mode = mxnet::DispatchMode::kFComputeEx;
    std::fill(outputs->begin(), outputs->end(), mxnet::kDefaultStorage);
    return true;
  };
  abi::SetCallback<mxnet::FInferStorageType>(op, "FInferStorageType", infer_storage);
  abi::SetCallback<mxnet::FComputeEx>(op, ("FComputeEx" + device).c_str(), [](const auto&...) {});
}

void RegisterPass(const std::shared_ptr<const OperatorSpec>& spec, const PassSpec& pass_spec) {
  const bool is_forward = &pass_spec == &spec->forward;
  const std::string name = is_forward ? spec->name : "_backward_" + spec->name;
  const Pass pass(spec, pass_spec);
  const auto bind = [&](auto method) { return Bind(pass, spec->name, method); };

  nnvm::Op& op = dmlc::Registry<nnvm::Op>::Get()->__REGISTER_OR_GET__(name);
  op.num_inputs = pass_spec.reads.size();
  op.num_outputs = pass_spec.writes.size();
  op.get_num_inputs = abi::ForHost(bind(&Pass::InputCount));
  op.get_num_outputs = abi::ForHost(bind(&Pass::OutputCount));
  op.attr_parser = abi::ForHost(bind(&Pass::ParseAttributes));
  abi::SetCallback(op, "FListInputNames", bind(&Pass::InputNames));
  abi::SetCallback(op, "FListOutputNames", bind(&Pass::OutputNames));
  abi::SetCallback(op, "FInferShape", bind(&Pass::InferShapes));
  abi::SetCallback(op, "FInferType", bind(&Pass::InferTypes));
  const auto set_compute = [&](const std::string& device) {
    if (!pass_spec.run_on_cpu) {
      LeaveArraysAlone(op, device);
    } else if (spec->make_state) {
      abi::SetCallback(op, ("FStatefulCompute" + device).c_str(), bind(&Pass::ComputeWithState));
    } else {
      abi::SetCallback(op, ("FCompute" + device).c_str(), bind(&Pass::Compute));
    }
  };
  set_compute("<cpu>");
  if (spec->make_state && is_forward) {
    abi::SetCallback(op, "FCreateOpState", bind(&Pass::CreateState));
  } else if (spec->make_state) {
    abi::SetAttribute(op, "TIsLayerOpBackward", true);
  }
  // A host without CUDA has no tables for these two, and the bridge cannot have it make one.
  if (HostHasFeature("CUDA")) {
    set_compute("<gpu>");
    // Kernels wait for their error flags, which a captured CUDA graph cannot do.
    abi::SetCallback<std::function<bool(const nnvm::NodeAttrs&, const bool)>>(
        op, "FIsCUDAGraphsCompatible", [](const nnvm::NodeAttrs&, bool) { return false; });
  }
  if (pass_spec.gradient || (is_forward && spec->backward)) {
    abi::SetCallback(op, "FGradient", bind(&Pass::Gradient));
  }
  if (!is_forward) return;

  abi::SetCallback(op, "FNumVisibleOutputs", bind(&Pass::VisibleOutputCount));
  const auto is_auxiliary = [](const auto& input) { return input.is_auxiliary_state; };
  if (std::any_of(spec->inputs.begin(), spec->inputs.end(), is_auxiliary)) {
    abi::SetCallback(op, "FMutateInputs", bind(&Pass::MutatedInputs));
  }
  op.describe(spec->doc);
  for (const auto& input : spec->inputs)
    op.add_argument(input.name, "NDArray-or-Symbol", input.doc);
  for (const auto& option : spec->options) op.add_argument(option.name, option.type, option.doc);
}

}  // namespace

void Register(OperatorSpec spec) {
  const auto shared = std::make_shared<const OperatorSpec>(std::move(spec));
  RegisterPass(shared, shared->forward);
  if (shared->backward) RegisterPass(shared, *shared->backward);
}

}  // namespace mxop
