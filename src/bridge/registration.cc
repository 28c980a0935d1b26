// Enters operators into MXNet's registry.
#include <mxnet/c_api.h>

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

// Has `compute` called with the arrays as they are. MXNet would otherwise make sparse inputs dense.
void TakeSparseInputs(const nnvm::Op& op, const std::string& device, mxnet::FComputeEx compute,
                      bool dense_ones_too) {
  const auto infer_storage = [=](const nnvm::NodeAttrs&, int, mxnet::DispatchMode* mode,
                                 std::vector<int>* inputs, std::vector<int>* outputs) {
    const auto is_sparse = [](int storage) { return storage > mxnet::kDefaultStorage; };
    const bool as_arrays = dense_ones_too || std::any_of(inputs->begin(), inputs->end(), is_sparse);
    *mode = as_arrays ? mxnet::DispatchMode::kFComputeEx : mxnet::DispatchMode::kFCompute;
    std::fill(outputs->begin(), outputs->end(), mxnet::kDefaultStorage);
    return true;
  };
  abi::SetCallback<mxnet::FInferStorageType>(op, "FInferStorageType", infer_storage);
  abi::SetCallback(op, ("FComputeEx" + device).c_str(), std::move(compute));
}

// Through DLPack, since NDArray::data is inline and depends on the host's build.
std::vector<mxnet::TBlob> StoredValues(const std::vector<mxnet::NDArray>& arrays) {
  std::vector<mxnet::TBlob> blobs;
  for (const mxnet::NDArray& array : arrays) {
    DLManagedTensorHandle view = nullptr;
    if (MXNDArrayToDLPack(const_cast<mxnet::NDArray*>(&array), &view) != 0) {
      throw dmlc::Error(MXGetLastError());
    }
    blobs.emplace_back(static_cast<DLManagedTensor*>(view)->dl_tensor);
    MXNDArrayCallDLPackDeleter(view);
  }
  return blobs;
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
    if (!pass_spec.run_on_cpu) {  // It only has a gradient.
      TakeSparseInputs(op, device, [](const auto&...) {}, /*dense_ones_too=*/true);
    } else if (spec->make_state) {
      abi::SetCallback(op, ("FStatefulCompute" + device).c_str(), bind(&Pass::ComputeWithState));
    } else {
      abi::SetCallback(op, ("FCompute" + device).c_str(), bind(&Pass::Compute));
    }
    if (!spec->reads_stored_values) return;
    const auto on_values = [compute = bind(&Pass::Compute)](const auto& attrs, const auto& context,
                                                            const auto& in, const auto& requests,
                                                            const auto& out) {
      compute(attrs, context, StoredValues(in), requests, StoredValues(out));
    };
    TakeSparseInputs(op, device, on_values, /*dense_ones_too=*/false);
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
