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

// Calls body(warp, item) for each R with a zero on its diagonal.
template <class T, class Body>
void ForEachSingular(const Tensor<gpu, 3, T>& r, const Device& device, Body body) {
  ForEach<Warp>(device, r.size(0), [=] __device__(Warp warp, Index item) {
    const int has_zero = HasZeroOnDiagonal(AsMatrix(r, item), warp.rank(), Warp::kSize);
    if (Max(warp, has_zero)) body(warp, item);
  });
}

template <class T>
Index FindSingular(const Tensor<gpu, 3, T>& r, const Device& device) {
  const FirstIndex singular =
      CarveWorkspace(device, [](Arena& arena) { return FirstIndex(arena, true); });
  singular.Reset(device);
  ForEachSingular(r, device, [=] __device__(Warp, Index item) { singular.Report(item); });
  return singular.Read(device);
}

template <class T>
void Run(const QrBackward<gpu, T>& job, const Device& device) {
  const Index matrices = job.r.size(0), m = job.q.size(1), n = job.r.size(2);
  *job.first_singular = job.check ? FindSingular(job.r, device) : kNoIndex;
  if (*job.first_singular != kNoIndex || ElementCount(job.a_grad.tensor) == 0) return;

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
  if (job.check) return;
  ForEachSingular(job.r, device, [=] __device__(Warp warp, Index item) {
    Spread(warp, 0, m * n, [&](Index i) { AsMatrix(job.a_grad.tensor, item).data[i] = NAN; });
  });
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
