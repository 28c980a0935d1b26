#include "bridge/repairs.h"

#include <dlfcn.h>
#include <mxnet/c_api.h>
#include <mxnet/ndarray.h>

#include <mutex>
#include <set>
#include <utility>

#include "bridge/abi.h"
#include "bridge/services.h"
#include "bridge/stock_kernels.h"
#include "bridge/stock_options.h"

namespace mxop {
namespace {

using Arrays = std::vector<mxnet::NDArray>;
enum Outputs { kData, kWeight, kBias };

template <class Wrapper>
void WrapOneDnn(const char* op, Wrapper wrapper) {
  abi::WrapCallback<mxnet::FComputeEx>(*nnvm::Op::Get(op), "FComputeEx<cpu>", wrapper);
}

bool UsesOneDnn(const mxnet::NDArray& array) {
  return array.dtype() == mshadow::kFloat32 || array.dtype() == mshadow::kBfloat16;
}

StockOptions OptionsOf(const nnvm::NodeAttrs& attrs) {
  return StockOptions(abi::Items(abi::View(attrs).dict));
}

// A plain copy would read need_grad, which a static graph leaves uninitialised.
mxnet::OpContext InMode(const mxnet::OpContext& context, bool is_train) {
  return {/*need_grad=*/true, is_train, context.run_ctx, context.async_on_complete,
          context.requested};
}

// Whether a backward pass may read the second output of a forward call. Only the calls of a graph
// have names. A graph does not always set need_grad, but it asks only for what it may read.
bool BackwardMayFollow(const nnvm::NodeAttrs& attrs, const mxnet::OpContext& context,
                       const Requests& requests) {
  return requests.size() > 1 && requests[1] != mxnet::kNullOp &&
         (!abi::View(attrs).name.empty() || context.need_grad);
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

// The calls of a layer that last ran in prediction, each known by an address that its backward call
// gets too: that of an output, or of its state.
class Predictions {
 public:
  void Note(const void* call, bool is_prediction) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (is_prediction) {
      addresses_.insert(call);
    } else {
      addresses_.erase(call);
    }
  }
  bool Has(const void* call) {
    const std::lock_guard<std::mutex> lock(mutex_);
    return addresses_.count(call) != 0;
  }

 private:
  std::mutex mutex_;
  std::set<const void*> addresses_;
};

constexpr std::size_t kMeans = 1;  // Among the forward outputs, and the backward inputs.

const void* AddressOf(const mxnet::TBlob& array) { return array.dptr_; }
const void* AddressOf(const mxnet::NDArray& array) {
  void* address = nullptr;  // NDArray::data is inline, and depends on the host's build.
  MXNDArrayGetData(const_cast<mxnet::NDArray*>(&array), &address);
  return address;
}

// BatchNorm's backward pass goes by its own mode, and cuDNN's always assumes training. For a
// forward pass in the other mode its gradient is wrong, and a prediction's moves the statistics.
// The option keeps a prediction away from cuDNN.
template <class Kernel>
void MakeBatchNormRememberItsMode(const char* key) {
  static auto& predictions = *new Predictions;  // The engine's threads outlive the statics.
  abi::WrapCallback<Kernel>(*nnvm::Op::Get("BatchNorm"), key,
                            [](const auto& original, const auto& attrs, const auto& context,
                               const auto& in, const Requests& requests, const auto& out) {
                              original(attrs, context, in, requests, out);
                              if (!BackwardMayFollow(attrs, context, requests)) return;
                              predictions.Note(AddressOf(out[kMeans]), !context.is_train);
                            });
  abi::WrapCallback<Kernel>(
      *nnvm::Op::Get("_backward_BatchNorm"), key,
      [](const auto& original, const auto& attrs, const auto& context, const auto& in,
         const auto&... rest) {
        if (!predictions.Has(AddressOf(in[kMeans]))) {
          return original(attrs, InMode(context, true), in, rest...);
        }
        const Attributes options = OptionsOf(attrs).OptionsWith({{"use_global_stats", "1"}});
        original(abi::NewNode("_backward_BatchNorm", options)->attrs, context, in, rest...);
      });
}

// SyncBatchNorm has the same fault, but no cuDNN.
void MakeSyncBatchNormRememberItsMode(const char* key) {
  static auto& predictions = *new Predictions;
  abi::WrapCallback<mxnet::FStatefulCompute>(
      *nnvm::Op::Get("_contrib_SyncBatchNorm"), key,
      [](const auto& original, const mxnet::OpStatePtr& state, const mxnet::OpContext& context,
         const auto&... rest) {
        predictions.Note(&state.get_state<char>(), !context.is_train);
        original(state, context, rest...);
      });
  abi::WrapCallback<mxnet::FStatefulCompute>(
      *nnvm::Op::Get("_backward__contrib_SyncBatchNorm"), key,
      [](const auto& original, const mxnet::OpStatePtr& state, const auto& context,
         const auto&... rest) {
        original(state, InMode(context, !predictions.Has(&state.get_state<char>())), rest...);
      });
}

// Without oneDNN, a CPU puts the terms of such a transposed convolution into the wrong places.
void RefuseStrideWithDilation(const nnvm::NodeAttrs& attrs) {
  const StockOptions options = OptionsOf(attrs);
  const std::vector<Index> kernel = options.Integers("kernel"), ones(kernel.size(), 1);
  const auto stride = options.Integers("stride", ones), dilate = options.Integers("dilate", ones);
  for (std::size_t i = 0; i < kernel.size(); ++i) {
    if (kernel[i] == 1 || stride[i] == 1 || dilate[i] == 1) continue;
    throw dmlc::Error(
        "MXNetError: Deconvolution: on a CPU, MXNet computes a stride with a dilation rightly only "
        "in float32, through oneDNN");
  }
}

void RefuseWrongDeconvolutions() {
  WrapKernels("Deconvolution", [](StockCall& call) {
    if (call.is_on_cpu()) RefuseStrideWithDilation(call.attrs);
    call.Original();
  });
  if (!HostHasFeature("MKLDNN")) return;
  WrapOneDnn("Deconvolution", [](const auto& original, const auto& attrs, const auto& context,
                                 const Arrays& in, const auto&... rest) {
    if (!UsesOneDnn(in[kData])) RefuseStrideWithDilation(attrs);
    original(attrs, context, in, rest...);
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
// generator of grey images, mistakes its weight's layout for the data's gradient. It fails where
// oneDNN wants the channels in blocks. That gradient is a plain convolution, which is also what
// oneDNN would run for it.
void ConvolveForOneFilter() {
  const mxnet::FComputeEx convolve =
      nnvm::Op::GetAttr<mxnet::FComputeEx>("FComputeEx<cpu>")[nnvm::Op::Get("Convolution")];
  const auto compute = [convolve](const auto& original, const auto& attrs, const auto& context,
                                  const Arrays& in, Requests requests, const Arrays& out) {
    const mxnet::NDArray &dy = in[0], &weight = in[1 + kWeight];
    const bool has_one_filter = weight.shape()[1] == 1;
    const bool is_depthwise = has_one_filter && weight.shape()[0] == dy.shape()[1];
    if (requests[kData] != mxnet::kNullOp && has_one_filter && !is_depthwise && UsesOneDnn(dy)) {
      Attributes options = {{"num_filter", std::to_string(weight.shape()[0])}, {"no_bias", "1"}};
      const std::set<std::string> shared = {"kernel", "stride", "dilate", "pad", "num_group"};
      for (const auto& option : abi::Items(abi::View(attrs).dict)) {
        if (shared.count(option.first)) options.push_back(option);
      }
      // Outside training, the weight would be left in the convolution's layout.
      convolve(abi::NewNode("Convolution", options)->attrs, InMode(context, true), {dy, weight},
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
        requests[kBias] == mxnet::kNullOp || !UsesOneDnn(in[0])) {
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
  WrapOneDnn("Pooling", [](const auto& original, const auto& attrs, const auto& context,
                           const Arrays& in, const Requests& requests, const Arrays& out) {
    // Only max pooling has a second output.
    const bool notes = context.is_train || BackwardMayFollow(attrs, context, requests);
    original(attrs, InMode(context, notes), in, requests, out);
  });
}

}  // namespace

void RepairLayers() {
  MakeDropoutRemember("FStatefulCompute<cpu>");
  MakeSyncBatchNormRememberItsMode("FStatefulCompute<cpu>");
  MakeBatchNormRememberItsMode<mxnet::FCompute>("FCompute<cpu>");
  RefuseWrongDeconvolutions();
  if (HostHasFeature("CUDA")) {
    MakeDropoutRemember("FStatefulCompute<gpu>");
    MakeSyncBatchNormRememberItsMode("FStatefulCompute<gpu>");
    MakeBatchNormRememberItsMode<mxnet::FCompute>("FCompute<gpu>");
  }
  if (!HostHasFeature("MKLDNN")) return;
  MakeBatchNormRememberItsMode<mxnet::FComputeEx>("FComputeEx<cpu>");
  AllocateWeightGradient();
  ConvolveForOneFilter();
  MakePoolingNoteItsMaxima();
  LetBiasHaveGradientAlone("_backward_FullyConnected");
  LetBiasHaveGradientAlone("_backward_Deconvolution");
}

}  // namespace mxop
