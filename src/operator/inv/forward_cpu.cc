#include "operator/inv/inv.h"
#include "operator/inv/lu_cpu.h"
#include "operator/singular/singular_cpu.h"

namespace mxop::MXOP_TARGET {
namespace {

// Both compute inverse(U) inverse(L) P. `work` is as large as the factors.

template <class T>
void Invert(LaneAlgebra<T> algebra, const Lu<LaneAlgebra<T>>& lu, const Matrix<Vec<T>>&,
            const Matrix<Vec<T>>& inverse, bool) {
  algebra.Assign(inverse, [&](Index i, Index j) {
    return lu.order.data[i] == static_cast<T>(j) ? Splat<T>(1) : Vec<T>{};
  });
  algebra.Solve(lu.factors, Triangle::UnitLower(), inverse);
  algebra.Solve(lu.factors, Triangle::Upper(), inverse);
}

// P comes last, so that inverse(L) is a triangle, whose zeros a few slices of columns can skip.
template <class T>
void Invert(const BlockAlgebra<T>& algebra, const Lu<BlockAlgebra<T>>& lu, const Matrix<T>& work,
            const Matrix<T>& inverse, bool add) {
  const Index n = work.rows;
  const int pairs = n < 256 ? 2 : std::max(4, algebra.threads());
  const double operations = 1.0 * n * n * n / kLanes<T>;
  // A slice from the left and one from the right are always as much work.
  algebra.Split(pairs, 1, operations, [&](Range share, const GemmScratch<T>& scratch) {
    for (int pair = share.begin; pair < share.end; ++pair) {
      for (const int slice : {pair, 2 * pairs - 1 - pair}) {
        const Range cols = Share(n, slice, 2 * pairs, kPanelWidth<T>);
        if (cols.size() == 0) continue;
        const Matrix<T> z = work.Cols(cols.begin, cols.size());
        const Index rest = n - cols.begin;
        Fill(z, T{0});
        for (Index j = 0; j < z.cols; ++j) z(cols.begin + j, j) = 1;
        SolveTriangle(lu.factors.Block(cols.begin, cols.begin, rest, rest), Triangle::UnitLower(),
                      z.Rows(cols.begin, rest), scratch);
        SolveTriangle(lu.factors, Triangle::Upper(), z, scratch);
      }
    }
  });
  algebra.Split(n, 1, 1.0 * n * n, [&](Range rows, const GemmScratch<T>&) {
    for (Index i = rows.begin; i < rows.end; ++i) {
      const T *source = work.Row(i), *order = lu.order.data;
      T* target = inverse.Row(i);
#pragma GCC unroll 4
      for (Index j = 0; j < n; ++j) {
        T& element = target[static_cast<Index>(order[j])];
        element = add ? element + source[j] : source[j];
      }
    }
  });
}

template <class Algebra>
class Eliminator {
  using T = typename Algebra::Scalar;
  using Job = Eliminate<cpu, T>;
  using E = typename Algebra::Element;

 public:
  Eliminator(const Job& job, Algebra algebra, Arena& arena)
      : job_(job),
        algebra_(std::move(algebra)),
        lu_(arena, job.a.size(1)),
        test_(arena, job.a.size(1), job.rcond),
        a_(Algebra::Staging(arena, job.a.size(1), job.a.size(1))),
        inverse_(Algebra::Staging(arena, job.inverts ? job.a.size(1) : 0, job.a.size(1))),
        work_(arena.TakeMatrix<E>(job.inverts ? job.a.size(1) : 0, job.a.size(1))) {}

  void operator()(Range items) {
    const FlagOf<E> singular = Factorise(items);
    if (Algebra::MayHold([&] { return singular; })) {
      algebra_.Assign(lu_.factors, [&](Index i, Index j) {
        return singular ? E{} + T{NAN} : lu_.factors(i, j);
      });
      ForEachFlagged(singular, items,
                     [&](Index item) { first_singular = std::min(first_singular, item); });
    }
    if (job_.inverts) {
      return Algebra::Write(job_.result, items, inverse_, [&](const Matrix<E>& inverse, bool add) {
        Invert(algebra_, lu_, work_, inverse, add);
      });
    }
    algebra_.Put(lu_.factors, job_.result, items);
    algebra_.Put(lu_.order, job_.order, items);
  }

  Index first_singular = kNoIndex;

 private:
  // Returns which of the items are singular.
  FlagOf<E> Factorise(Range items) const {
    lu_.Read(algebra_, job_.a, items);
    const DeterminantBound<E> bound(lu_.factors);
    const FlagOf<E> zero_pivot = lu_.Factorise(algebra_);
    const FlagOf<E> open = !zero_pivot && !bound.Shows(lu_.factors, job_.rcond);
    if (job_.rcond == 0 || !Algebra::MayHold([&] { return open; })) return zero_pivot;
    const Verdict<E> verdict =
        test_(algebra_, Algebra::Read(job_.a, items, a_), LuFactors<E>{lu_.factors, lu_.order});
    return zero_pivot || (open && verdict.singular);
  }

  const Job& job_;
  const Algebra algebra_;
  const Lu<Algebra> lu_;
  const SingularityTest<T, E> test_;
  const Matrix<E> a_, inverse_, work_;
};

template <class T>
void Run(const Eliminate<cpu, T>& job, const Device& device) {
  const Index n = job.a.size(1);
  Index& singular = *job.first_singular = kNoIndex;
  if (n == 0) return;
  RunBatch<Eliminator, T>(job, device, {job.a.size(0), n, n}, kLuInLanes, [&](const auto& done) {
    singular = std::min(singular, done.first_singular);
  });
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(Eliminate)
