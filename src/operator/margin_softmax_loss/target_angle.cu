#include "kernel/cuda/launch.h"
#include "operator/margin_softmax_loss/target_angle.h"
#include "operator/margin_softmax_loss/target_angle_cuda.h"

namespace mxop::cuda {
namespace {

template <class T>
void Run(const TargetAngles<gpu, T>& job, const Device& device) {
  ForEach<Warp>(device, job.data.rows, [=] __device__(Warp warp, Index n) {
    RowSummary row;
    row.inverse_length = ExactInverseLength<T>(warp, job.data, n);
    MeasureTarget<T>(warp, job, n, job.TargetOf(n), row);
    if (warp.rank() == 0) job.Put(n, row.target);
  });
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(TargetAngles)
