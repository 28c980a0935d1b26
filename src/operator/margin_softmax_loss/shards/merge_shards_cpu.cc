#include "kernel/cpu/target.h"
#include "operator/margin_softmax_loss/shards/merge_shards.h"

namespace mxop::MXOP_TARGET {
namespace {

void Run(const MergeShards<cpu, double>& job, const Device&) {
  for (Index n = 0; n < job.batch(); ++n) job.Put(n);
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL_OF_TYPE(MergeShards, double)
