#include "kernel/cpu/batch.h"
#include "operator/qr/gradient.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class Algebra>
class Gradient {
  using T = typename Algebra::Scalar;
  using E = typename Algebra::Element;

 public:
  Gradient(const QrBackward<cpu, T>& job, Algebra algebra, Arena& arena)
      : job_(job),
        algebra_(std::move(algebra)),
        q_(StagingFor(job.q, arena)),
        r_(StagingFor(job.r, arena)),
        q_grad_(StagingFor(job.q_grad, arena)),
        r_grad_(StagingFor(job.r_grad, arena)),
        a_grad_(StagingFor(job.a_grad.tensor, arena)),
        scratch_(arena, job.q.size(1), job.r.size(2)) {}

  void operator()(Range items) const {
    algebra_.Expect(
        {NextMatrix(job_.r, items), NextMatrix(job_.r_grad, items), NextMatrix(job_.q, items)});
    const auto read = [&](const Tensor<cpu, 3, T>& batch, const Matrix<E>& staging) {
      return batch.size(0) == 0 ? Matrix<E>{} : Algebra::Read(batch, items, staging);
    };
    Algebra::Write(job_.a_grad, items, a_grad_, [&](const Matrix<E>& a_grad, bool add) {
      QrGradient(algebra_, read(job_.q, q_), read(job_.r, r_), read(job_.q_grad, q_grad_),
                 read(job_.r_grad, r_grad_), scratch_, a_grad, add);
    });
  }

 private:
  static Matrix<E> StagingFor(const Tensor<cpu, 3, T>& batch, Arena& arena) {
    return Algebra::Staging(arena, batch.size(1), batch.size(2));
  }

  const QrBackward<cpu, T>& job_;
  const Algebra algebra_;
  const Matrix<E> q_, r_, q_grad_, r_grad_, a_grad_;
  const QrGradientScratch<E> scratch_;
};

template <class T>
void Run(const QrBackward<cpu, T>& job, const Device& device) {
  if (ElementCount(job.a_grad.tensor) == 0) return;
  RunBatch<Gradient, T>(job, device, {job.r.size(0), job.q.size(1), job.r.size(2)},
                        kQrGradientInLanes);
}

template <class T>
void Run(const BandMask<cpu, T>& job, const Device& device) {
  const Index count = ElementCount(job.mask.tensor);
  ParallelFor(ThreadsFor(device.threads, count, count), count, [&](Index i, int) { job.Put(i); });
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(QrBackward)
MXOP_CPU_KERNEL(BandMask)
