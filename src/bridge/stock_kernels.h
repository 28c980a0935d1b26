// Wraps the kernels of MXNet's own operators, and calls them from within such a wrapper.
//
// Unlike a change to the graph, a wrapper sees the shapes, the requests and, on a CPU, the values.
// So it can leave alone the calls that MXNet gets right.
#pragma once

#include <mxnet/op_attr_types.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "definition/options.h"

namespace mxop {

using Blobs = std::vector<mxnet::TBlob>;
using Requests = std::vector<mxnet::OpReqType>;

// One call of an operator on dense arrays, on either device.
class StockCall {
 public:
  StockCall(const mxnet::FCompute& original, const nnvm::NodeAttrs& attrs,
            const mxnet::OpContext& context, const Blobs& in, const Requests& requests,
            const Blobs& out)
      : attrs(attrs), context(context), in(in), requests(requests), out(out), original_(original) {}
  ~StockCall();

  const nnvm::NodeAttrs& attrs;
  const mxnet::OpContext& context;
  const Blobs& in;
  const Requests& requests;
  const Blobs& out;

  bool is_on_cpu() const { return context.run_ctx.ctx.dev_mask() == mxnet::cpu::kDevMask; }

  // Runs the wrapped kernel: as it was called, or on other arrays.
  void Original() const { Original(in, requests, out); }
  void Original(const Blobs& in, const Requests& requests, const Blobs& out) const {
    original_(attrs, context, in, requests, out);
  }

  // Runs another operator's kernel, with this call's resources.
  void Run(const std::string& op, const Attributes& options, const Blobs& in,
           const Requests& requests, const Blobs& out) const;
  // The same into a new array, which is returned.
  mxnet::TBlob Apply(const std::string& op, const Attributes& options, const Blobs& in,
                     const mxnet::TBlob& like);

  // An array that lasts to the end of this call.
  mxnet::TBlob NewLike(const mxnet::TBlob& like);

 private:
  struct GpuBlock;

  const mxnet::FCompute& original_;
  std::vector<std::unique_ptr<char[]>> cpu_blocks_;
  std::vector<GpuBlock*> gpu_blocks_;
};

// Puts the wrapper in the place of the operator's kernels for dense arrays, on both devices.
void WrapKernels(const std::string& op, std::function<void(StockCall&)> wrapper);

}  // namespace mxop
