#include "operator/inv/inv.h"
#include "operator/inv/lu_cpu.h"
#include "operator/singular/singular_cpu.h"

namespace mxop::MXOP_TARGET {
namespace {

// Both compute inverse(U) inverse(L) P. In lanes P comes first.
template <class T>
void Invert(LaneAlgebra<T> algebra, const Lu<LaneAlgebra<T>>& lu, const Matrix<Vec<T>>& inverse) {
  algebra.Assign(inverse, [&](Index i, Index j) {
    return lu.order.data[i] == static_cast<T>(j) ? Splat<T>(1) : Vec<T>{};
  });
  algebra.Solve(lu.factors, Triangle::UnitLower(), inverse);
  algebra.Solve(lu.factors, Triangle::Upper(), inverse);
}

// In blocks P is left to PermuteColumns, so that inverse(L) is a triangle, whose zeros a few slices
// of columns can skip.
template <class T>
void Invert(const BlockAlgebra<T>& algebra, const Lu<BlockAlgebra<T>>& lu, const Matrix<T>& work) {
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
}

template <class T>
void PermuteColumns(const BlockAlgebra<T>& algebra, const Matrix<T>& work, const T* order,
                    const Matrix<T>& inverse, bool add) {
  const Index n = work.rows;
  algebra.Split(n, 1, 1.0 * n * n, [&](Range rows, const GemmScratch<T>&) {
    for (Index i = rows.begin; i < rows.end; ++i) {
      const T* source = work.Row(i);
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
        inverse_(TakeInverse(arena, job.inverts ? job.a.size(1) : 0)) {}

  void operator()(Range items) {
    lu_.Read(algebra_, job_.a, items);
    const DeterminantBound<E> bound(lu_.factors);
    FlagOf<E> singular = lu_.Factorise(algebra_);
    if (job_.inverts) Invert(algebra_, lu_, inverse_);
    const FlagOf<E> open = !singular && !bound.Shows(lu_.factors, job_.rcond);
    if (job_.rcond > 0 && Algebra::MayHold([&] { return open; })) {
      singular = singular || (open && Test(items).singular);
    }
    const Matrix<E> result = job_.inverts ? inverse_ : lu_.factors;
    if (Algebra::MayHold([&] { return singular; })) {
      algebra_.Assign(result,
                      [&](Index i, Index j) { return singular ? E{} + T{NAN} : result(i, j); });
      ForEachFlagged(singular, items,
                     [&](Index item) { first_singular = std::min(first_singular, item); });
    }
    algebra_.Put(lu_.order, job_.order, items);
    if constexpr (kInBlocks) {
      if (job_.inverts) {
        return Algebra::Write(job_.result, items, {}, [&](const Matrix<T>& inverse, bool add) {
          PermuteColumns(algebra_, inverse_, lu_.order.data, inverse, add);
        });
      }
    }
    algebra_.Put(result, job_.result, items);
  }

  Index first_singular = kNoIndex;

 private:
  static constexpr bool kInBlocks = Algebra::kMatrices == 1;

  static Matrix<E> TakeInverse(Arena& arena, Index n) {
    return kInBlocks ? arena.TakeMatrix<E>(n, n) : Algebra::Staging(arena, n, n);
  }

  // In blocks, a product with the inverse takes a fraction of the time of two thin solves.
  Verdict<E> Test(Range items) const {
    const Matrix<E> a = Algebra::Read(job_.a, items, a_);
    if constexpr (kInBlocks) {
      if (job_.inverts) return test_(algebra_, a, InverseFactors<E>{inverse_, lu_.order});
    }
    return test_(algebra_, a, LuFactors<E>{lu_.factors, lu_.order});
  }

  const Job& job_;
  const Algebra algebra_;
  const Lu<Algebra> lu_;
  const SingularityTest<T, E> test_;
  const Matrix<E> a_, inverse_;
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
