#include "bridge/stock_kernels.h"

#include <mxnet/storage.h>

#include <algorithm>
#include <list>

#include "bridge/abi.h"
#include "bridge/services.h"

namespace mxop {
namespace {

const char* KeyOfKernels(bool on_cpu) { return on_cpu ? "FCompute<cpu>" : "FCompute<gpu>"; }

}  // namespace

// A GPU's kernels outlive the call, and a captured CUDA graph keeps their addresses. So a block is
// never freed, and serves only the thread, and with it the stream, that made it. The operator's
// temporary space would not do, since the kernels use that themselves.
struct StockCall::GpuBlock {
  mxnet::Storage::Handle memory;
  bool is_taken = false;
};

StockCall::~StockCall() {
  for (GpuBlock* block : gpu_blocks_) block->is_taken = false;
}

mxnet::TBlob StockCall::NewLike(const mxnet::TBlob& like) {
  const mxnet::Context& device = context.run_ctx.ctx;
  const std::size_t bytes = like.Size() * mshadow::mshadow_sizeof(like.type_flag_);
  const auto at = [&](void* memory) {
    return mxnet::TBlob(memory, like.shape_, like.dev_mask(), like.type_flag_, like.dev_id());
  };
  if (is_on_cpu()) return at(cpu_blocks_.emplace_back(new char[bytes]).get());

  std::size_t size = 1024;  // In powers of two, growing arrays leave few blocks behind.
  while (size < bytes) size *= 2;
  thread_local std::list<GpuBlock> blocks;
  auto block = std::find_if(blocks.begin(), blocks.end(), [&](const GpuBlock& block) {
    return !block.is_taken && block.memory.ctx == device && block.memory.size >= size;
  });
  if (block == blocks.end()) {
    block = blocks.insert(block, {mxnet::Storage::Get()->Alloc(size, device)});
  }
  block->is_taken = true;
  return at(gpu_blocks_.emplace_back(&*block)->memory.dptr);
}

void StockCall::Run(const std::string& op, const Attributes& options, const Blobs& in,
                    const Requests& requests, const Blobs& out) const {
  const auto& kernels = nnvm::Op::GetAttr<mxnet::FCompute>(KeyOfKernels(is_on_cpu()));
  kernels[nnvm::Op::Get(op)](abi::NewNode(op, options)->attrs, context, in, requests, out);
}

mxnet::TBlob StockCall::Apply(const std::string& op, const Attributes& options, const Blobs& in,
                              const mxnet::TBlob& like) {
  const mxnet::TBlob result = NewLike(like);
  Run(op, options, in, {mxnet::kWriteTo}, {result});
  return result;
}

void WrapKernels(const std::string& op_name, std::function<void(StockCall&)> wrapper) {
  const nnvm::Op* op = nnvm::Op::Get(op_name);
  for (const bool on_cpu : {true, false}) {
    if (!on_cpu && !HostHasFeature("CUDA")) continue;
    if (!nnvm::Op::GetAttr<mxnet::FCompute>(KeyOfKernels(on_cpu)).count(op)) continue;
    abi::WrapCallback<mxnet::FCompute>(*op, KeyOfKernels(on_cpu), [wrapper](const auto&... given) {
      StockCall call(given...);
      wrapper(call);
    });
  }
}

}  // namespace mxop
