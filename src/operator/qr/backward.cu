#include "kernel/cuda/batch.h"
#include "kernel/cuda/blocked.h"
#include "operator/qr/gradient.h"

namespace mxop::cuda {
namespace {

MXOP_ON_EITHER_SIDE
template <class Algebra, class T>
MXOP_SHARED void Differentiate(const Algebra& algebra, const QrBackward<gpu, T>& job, Index item,
                               const QrGradientScratch<T>& scratch) {
  const Matrix<T> absent{};
  QrGradient(algebra, AsMatrix(job.q, item), AsMatrix(job.r, item),
             job.q_grad.size(0) == 0 ? absent : AsMatrix(job.q_grad, item),
             job.r_grad.size(0) == 0 ? absent : AsMatrix(job.r_grad, item), scratch,
             AsMatrix(job.a_grad.tensor, item), job.a_grad.adds());
}

template <class T>
void Run(const QrBackward<gpu, T>& job, const Device& device) {
  const Index matrices = job.r.size(0), m = job.q.size(1), n = job.r.size(2);
  if (ElementCount(job.a_grad.tensor) == 0) return;
  if (IsTooLargeForTeams(m, n)) {
    InRuns<T>(
        device, matrices, [&](RunArena& arena) { return QrGradientScratch<T>(arena, m, n); },
        [&](const auto& algebra, Index first, const auto& scratch) {
          Differentiate(algebra, job, first, scratch);
        });
  } else {
    const TeamPlan<T> teams = CarveWorkspace(device, [&](Arena& arena) {
      return PlanTeams<QrGradientScratch<T>, T>(arena, device, matrices, m, n);
    });
    teams.Run(device, [=] __device__(auto team, Index item, TeamArena<T>& arena) {
      Differentiate(TeamAlgebra<decltype(team), T>(), job, item, QrGradientScratch<T>(arena, m, n));
    });
  }
}

template <class T>
void Run(const BandMask<gpu, T>& job, const Device& device) {
  ForEach<Thread>(device, ElementCount(job.mask.tensor),
                  [=] __device__(Thread, Index i) { job.Put(i); });
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(QrBackward)
MXOP_CUDA_KERNEL(BandMask)
