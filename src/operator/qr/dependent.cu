#include "kernel/cuda/batch.h"
#include "operator/qr/dependent.h"

namespace mxop::cuda {
namespace {

template <class T>
void Run(const FindDependent<gpu, T>& job, const Device& device) {
  *job.first_singular = kNoIndex;
  if (ElementCount(job.r) == 0) return;
  const Index k = job.r.size(1);
  const auto scratch = CarveWorkspace(device, [&](Arena& arena) {
    TeamArena<T> measure;
    SingularityTest<T, T>(measure, k, job.rcond);
    return std::pair{FirstIndex(arena, job.check),
                     TeamPlan<T>(arena, device, job.r.size(0), k, k, measure)};
  });
  const FirstIndex singular = scratch.first;
  singular.Reset(device);
  scratch.second.Run(device, [=] __device__(auto team, Index item, TeamArena<T>& arena) {
    const Verdict<T> verdict =
        job.Judge(TeamAlgebra<decltype(team), T>(), SingularityTest<T, T>(arena, k, job.rcond),
                  AsMatrix(job.r, item).Cols(0, k));
    if (verdict.singular && team.rank() == 0) singular.Report(item);
    if (verdict.regular || job.spoiled.size(0) == 0) return;
    team.Sync();  // All have read R.
    const Matrix<T> spoiled = AsMatrix(job.spoiled, item);
    Spread(team, 0, spoiled.rows * spoiled.cols, [&](Index i) { spoiled.data[i] = NAN; });
  });
  *job.first_singular = singular.Read(device);
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(FindDependent)
