#include "operator/inv/inv.h"
#include "operator/inv/lu_cpu.h"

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
  using Job = Eliminate<cpu, typename Algebra::Scalar>;
  using E = typename Algebra::Element;

 public:
  Eliminator(const Job& job, Algebra algebra, Arena& arena)
      : job_(job),
        algebra_(std::move(algebra)),
        lu_(arena, job.a.size(1)),
        inverse_(Algebra::Staging(arena, job.inverts ? job.a.size(1) : 0, job.a.size(1))),
        work_(arena.TakeMatrix<E>(job.inverts ? job.a.size(1) : 0, job.a.size(1))) {}

  void operator()(Range items) {
    first_singular = std::min(first_singular, lu_.Factorise(algebra_, job_.a, items));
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
  const Job& job_;
  const Algebra algebra_;
  const Lu<Algebra> lu_;
  const Matrix<E> inverse_, work_;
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
