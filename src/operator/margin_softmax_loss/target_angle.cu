#include "kernel/cuda/launch.h"
#include "operator/margin_softmax_loss/target_angle.h"
#include "operator/margin_softmax_loss/target_angle_cuda.h"

namespace mxop::cuda {
namespace {

template <class T>
void Run(const TargetAngles<gpu, T>& job, const Device& device) {
  ForEach<Warp>(device, job.data.rows, [=] __device__(Warp warp, Index n) {
    const double label = job.label[n];
    RowSummary row;
    if (!job.HasNoTargetHere(label)) {
      row.inverse_length = ExactInverseLength<T>(warp, job.data, n);
      MeasureTarget<T>(warp, job, n, static_cast<Index>(label) - job.options.first_class, row);
    }
    if (warp.rank() == 0) job.Put(n, row.target);
  });
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(TargetAngles)
