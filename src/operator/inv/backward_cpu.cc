#include "kernel/cpu/batch.h"
#include "operator/inv/inv.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class Algebra>
class Gradient {
  using Job = InvBackward<cpu, typename Algebra::Scalar>;
  using E = typename Algebra::Element;

 public:
  Gradient(const Job& job, Algebra algebra, Arena& arena)
      : job_(job),
        algebra_(std::move(algebra)),
        n_(job.inverse.size(1)),
        y_(Algebra::Staging(arena, n_, n_)),
        y_grad_(Algebra::Staging(arena, n_, n_)),
        a_grad_(Algebra::Staging(arena, n_, n_)),
        product_(arena.TakeMatrix<E>(n_, n_)) {}

  void operator()(Range items) const {
    algebra_.Expect({NextMatrix(job_.inverse, items), NextMatrix(job_.inverse_grad, items),
                     NextMatrix(job_.a_grad.tensor, items)});
    Algebra::Write(job_.a_grad, items, a_grad_, [&](const Matrix<E>& a_grad, bool add) {
      InverseGradient(algebra_, Algebra::Read(job_.inverse, items, y_),
                      Algebra::Read(job_.inverse_grad, items, y_grad_), product_, a_grad, add);
    });
  }

 private:
  const Job& job_;
  const Algebra algebra_;
  const Index n_;
  const Matrix<E> y_, y_grad_, a_grad_, product_;
};

template <class T>
void Run(const InvBackward<cpu, T>& job, const Device& device) {
  const Index n = job.inverse.size(1);
  if (!job.a_grad.wanted()) return;
  RunBatch<Gradient, T>(job, device, {job.inverse.size(0), n, n}, kInverseGradientInLanes);
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(InvBackward)
