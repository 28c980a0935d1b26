#include "bridge/repairs.h"

#include <dlfcn.h>
#include <mxnet/c_api.h>
#include <mxnet/ndarray.h>

#include <set>
#include <utility>

#include "bridge/abi.h"
#include "bridge/services.h"

namespace mxop {
namespace {

using Arrays = std::vector<mxnet::NDArray>;
using Requests = std::vector<mxnet::OpReqType>;
enum Outputs { kData, kWeight, kBias };

template <class Wrapper>
void WrapOneDnn(const char* op, Wrapper wrapper) {
  abi::WrapCallback<mxnet::FComputeEx>(*nnvm::Op::Get(op), "FComputeEx<cpu>", wrapper);
}

bool UsesOneDnn(const mxnet::NDArray& array) {
  return array.dtype() == mshadow::kFloat32 || array.dtype() == mshadow::kBfloat16;
}

// Dropout forgets in its backward pass that it has dropped anything, so each later one lets the
// whole gradient through. A rule cannot do without that pass: only it can read cuDNN's mask.
void MakeDropoutRemember(const char* key) {
  // The first members of mxnet::op::DropoutOp, for which MXNet ships no header.
  struct State {
    float keep_probability;
    int mode;
    mxnet::TShape axes;
    bool passes_through;
  };
  abi::WrapCallback<mxnet::FStatefulCompute>(
      *nnvm::Op::Get("_backward_Dropout"), key,
      [](const auto& original, const mxnet::OpStatePtr& state, const auto&... rest) {
        bool& passes_through = state.get_state<State>().passes_through;
        const bool before = passes_through;
        original(state, rest...);
        passes_through = before;
      });
}

// On oneDNN, a transposed convolution takes the address of its weight's gradient before that has
// memory, and so fails unless it is a parameter's own buffer.
void AllocateWeightGradient() {
  // NDArray::GetMKLDNNData allocates. The inline ways to do so depend on the host's build.
  const auto allocate = reinterpret_cast<const void* (*)(const mxnet::NDArray*)>(
      dlsym(RTLD_DEFAULT, "_ZNK5mxnet7NDArray13GetMKLDNNDataEv"));
  Require(allocate != nullptr, "this MXNet has oneDNN, but not NDArray::GetMKLDNNData");
  WrapOneDnn("_backward_Deconvolution",
             [allocate](const auto& original, const auto& attrs, const auto& context,
                        const Arrays& in, const Requests& requests, const Arrays& out) {
               if (requests[kWeight] != mxnet::kNullOp && UsesOneDnn(in[0]))
                 allocate(&out[kWeight]);
               original(attrs, context, in, requests, out);
             });
}

// On oneDNN, a transposed convolution with one filter in each group, such as the last layer of a
// generator of grey images, mistakes its weight's layout for the data's gradient and fails. That
// gradient is a plain convolution.
void ConvolveForOneFilter() {
  const mxnet::FComputeEx convolve =
      nnvm::Op::GetAttr<mxnet::FComputeEx>("FComputeEx<cpu>")[nnvm::Op::Get("Convolution")];
  const auto compute = [convolve](const auto& original, const auto& attrs, mxnet::OpContext context,
                                  const Arrays& in, Requests requests, const Arrays& out) {
    const mxnet::NDArray &dy = in[0], &weight = in[1 + kWeight];
    if (requests[kData] != mxnet::kNullOp && weight.shape()[1] == 1 && UsesOneDnn(dy)) {
      Attributes options = {{"num_filter", std::to_string(weight.shape()[0])}, {"no_bias", "1"}};
      const std::set<std::string> shared = {"kernel", "stride", "dilate", "pad", "num_group"};
      for (const auto& option : abi::Items(abi::View(attrs).dict)) {
        if (shared.count(option.first)) options.push_back(option);
      }
      context.is_train = true;  // Otherwise the weight would be left in the convolution's layout.
      convolve(abi::NewNode("Convolution", options)->attrs, context, {dy, weight},
               {std::exchange(requests[kData], mxnet::kNullOp)}, {out[kData]});
    }
    original(attrs, context, in, requests, out);
  };
  WrapOneDnn("_backward_Deconvolution", compute);
}

// On oneDNN, the bias gets its gradient only if the weight does: FullyConnected silently leaves it
// unwritten. So the weight's is computed too, and thrown away.
void LetBiasHaveGradientAlone(const char* op) {
  const auto compute = [](const auto& original, const auto& attrs, const auto& context,
                          const Arrays& in, const Requests& requests, const Arrays& out) {
    if (out.size() <= kBias || requests[kWeight] != mxnet::kNullOp ||
        requests[kBias] == mxnet::kNullOp) {
      return original(attrs, context, in, requests, out);
    }
    const mxnet::NDArray& weight = in[1 + kWeight];
    const std::vector<std::uint32_t> shape(weight.shape().begin(), weight.shape().end());
    NDArrayHandle handle = nullptr;
    if (MXNDArrayCreateEx(shape.data(), shape.size(), mxnet::Context::kCPU, 0, /*delay_alloc=*/0,
                          weight.dtype(), &handle) != 0) {
      throw dmlc::Error(MXGetLastError());
    }
    const auto release = [](NDArrayHandle array) { MXNDArrayFree(array); };  // See FindHost.
    const std::unique_ptr<void, decltype(release)> unwanted(handle, release);
    original(attrs, context, in, Requests{requests[kData], mxnet::kWriteTo, requests[kBias]},
             Arrays{out[kData], *static_cast<mxnet::NDArray*>(handle), out[kBias]});
  };
  WrapOneDnn(op, compute);
}

// On oneDNN, max pooling notes where its maxima are only in training. A gradient in prediction then
// silently goes to the wrong elements.
void MakePoolingNoteItsMaxima() {
  WrapOneDnn("Pooling", [](const auto& original, const auto& attrs, mxnet::OpContext context,
                           const auto&... rest) {
    context.is_train |= context.need_grad;
    original(attrs, context, rest...);
  });
}

}  // namespace

void RepairBackwardOperators() {
  MakeDropoutRemember("FStatefulCompute<cpu>");
  if (HostHasFeature("CUDA")) MakeDropoutRemember("FStatefulCompute<gpu>");
  if (!HostHasFeature("MKLDNN")) return;
  AllocateWeightGradient();
  ConvolveForOneFilter();
  MakePoolingNoteItsMaxima();
  LetBiasHaveGradientAlone("_backward_FullyConnected");
  LetBiasHaveGradientAlone("_backward_Deconvolution");
}

}  // namespace mxop
