#include "operator/margin_softmax_loss/target_angle_cpu.h"

#include "operator/margin_softmax_loss/class_blocks_cpu.h"
#include "operator/margin_softmax_loss/target_angle.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class T>
void Run(const TargetAngles<cpu, T>& job, const Device& device) {
  const std::vector<Index> targets = ReadTargets(job);
  const std::vector<RowScratch<T>> scratch =
      CarveWorkspace(device, [&](Arena& arena) { return TakeRowScratch<T>(arena, job, device); });
  ParallelFor(scratch.size(), job.data.rows, [&](Index n, int thread) {
    const T* x = scratch[thread].data.ReadRow(n);
    RowSummary row;
    row.inverse_length = ExactInverseLength(x, job.data.cols);
    MeasureTarget(job, x, scratch[thread].weight, targets[n], row);
    job.Put(n, row.target);
  });
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(TargetAngles)
