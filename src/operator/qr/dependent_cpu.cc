#include "kernel/cpu/rows.h"
#include "operator/qr/dependent.h"
#include "operator/singular/singular_cpu.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class Algebra>
class Finder {
  using T = typename Algebra::Scalar;
  using E = typename Algebra::Element;

 public:
  Finder(const FindDependent<cpu, T>& job, Algebra algebra, Arena& arena)
      : job_(job),
        algebra_(std::move(algebra)),
        r_(Algebra::Staging(arena, job.r.size(1), job.r.size(2))),
        test_(arena, job.r.size(1), job.rcond) {}

  void operator()(Range items) {
    const Matrix<E> square = Algebra::Read(job_.r, items, r_).Cols(0, job_.r.size(1));
    const FlagOf<E> bounded = DeterminantBound<E>(square).Shows(square, job_.rcond);
    if (!Algebra::MayHold([&] { return !bounded; })) return;
    const Verdict<E> verdict = job_.Judge(algebra_, test_, square);
    ForEachFlagged(verdict.singular && !bounded, items,
                   [&](Index item) { first_singular = std::min(first_singular, item); });
    if (job_.spoiled.size(0) == 0) return;
    ForEachFlagged(!verdict.regular && !bounded, items,
                   [&](Index item) { Fill(AsMatrix(job_.spoiled, item), T{NAN}); });
  }

  Index first_singular = kNoIndex;

 private:
  const FindDependent<cpu, T>& job_;
  const Algebra algebra_;
  const Matrix<E> r_;
  const SingularityTest<T, E> test_;
};

template <class T>
void Run(const FindDependent<cpu, T>& job, const Device& device) {
  Index& singular = *job.first_singular = kNoIndex;
  if (ElementCount(job.r) == 0) return;
  BatchSize size{job.r.size(0), job.r.size(1), job.r.size(2)};
  size.products = 24 / (size.rows + 8.0);  // A few slow passes over each matrix.
  RunBatch<Finder, T>(job, device, size, kSolveInLanes, [&](const auto& done) {
    singular = std::min(singular, done.first_singular);
  });
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(FindDependent)
