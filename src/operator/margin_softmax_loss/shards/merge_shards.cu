#include "kernel/cuda/launch.h"
#include "operator/margin_softmax_loss/shards/merge_shards.h"

namespace mxop::cuda {
namespace {

void Run(const MergeShards<gpu, double>& job, const Device& device) {
  ForEach<Thread>(device, job.batch(), [=] __device__(Thread, Index n) { job.Put(n); });
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL_OF_TYPE(MergeShards, double)
