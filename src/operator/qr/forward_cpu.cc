#include "kernel/cpu/batch.h"
#include "operator/qr/blocked_cpu.h"
#include "operator/qr/lanes_cpu.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class Algebra>
using Factoriser =
    std::conditional_t<Algebra::kMatrices == 1, BlockFactoriser<typename Algebra::Scalar>,
                       LaneFactoriser<typename Algebra::Scalar>>;

template <class T>
void Run(const QrForward<cpu, T>& job, const Device& device) {
  if (job.m() == 0) return;
  // A complete Q may be larger than A.
  const BatchSize size{job.a.size(0), job.m(), std::max<Index>(job.n(), job.q.tensor.size(2))};
  RunBatch<Factoriser, T>(job, device, size, kQrInLanes);
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(QrForward)
