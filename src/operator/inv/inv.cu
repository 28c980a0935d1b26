// For an inverse, the elimination of inv.h goes on above the diagonal too (Gauss-Jordan), which
// keeps a whole team busy where triangular solves would not. Step k then also divides row k by the
// pivot, and column k, which would become a unit vector, takes the column of the inverse instead.
// In the end the row swaps are undone on the columns.
#include "kernel/cuda/batch.h"
#include "kernel/cuda/blocked.h"
#include "kernel/cuda/solver.h"
#include "operator/inv/inv.h"

namespace mxop::cuda {
namespace {

template <class T>
struct Elimination {
  MXOP_ON_EITHER_SIDE
  template <class AnyArena>
  MXOP_SHARED Elimination(AnyArena& arena, Index n, Index cols)
      : a(arena.template TakeMatrix<T>(n, cols)),
        factors(arena.template Take<T>(n)),
        row_order(arena.template Take<T>(n)) {}

  // In a RunArena.
  __device__ Elimination Item(Index item) const {
    Elimination work = *this;
    work.a = a.Item(item), work.factors += item * a.rows, work.row_order += item * a.rows;
    return work;
  }

  // The first of the largest from row k on, or a NaN.
  template <class Team>
  __device__ Index FindPivot(const Team& team, Index k, Index col) const {
    const auto size = [&](Index i) {
      return a(i, col) != a(i, col) ? T{INFINITY} : std::fabs(a(i, col));
    };
    T largest = 0;
    Spread(team, k, a.rows, [&](Index i) { largest = std::fmax(largest, size(i)); });
    largest = Max(team, largest);
    Index row = a.rows;
    Spread(team, k, a.rows, [&](Index i) { row = size(i) == largest && i < row ? i : row; });
    return Min(team, row);
  }

  // The steps of inv.h for a's columns, which are the matrix's from `first` on. Returns false at a
  // zero pivot.
  template <class Team>
  __device__ bool Run(const Team& team, bool inverts, Index first) const {
    Spread(team, 0, a.rows, [&](Index i) { row_order[i] = static_cast<T>(i); });
    team.Sync();
    for (Index col = 0; col < a.cols; ++col) {
      const Index k = first + col, other = FindPivot(team, k, col);
      const T pivot = a(other, col);
      if (pivot == 0) return false;
      team.Sync();
      Spread(team, 0, a.cols, [&](Index j) { Swap(a(k, j), a(other, j)); });
      if (team.rank() == 0) Swap(row_order[k], row_order[other]);
      team.Sync();
      const Index top = inverts ? 0 : k + 1, left = inverts ? 0 : col + 1;
      Spread(team, top, a.rows, [&](Index i) {
        factors[i] = a(i, col) / pivot;
        a(i, col) = !inverts ? factors[i] : i == k ? 1 : 0;
      });
      team.Sync();
      SpreadMatrix(team, a.rows - top, a.cols - left, [&](Index i, Index j) {
        if (top + i != k) a(top + i, left + j) -= factors[top + i] * a(k, left + j);
      });
      team.Sync();
      if (!inverts) continue;
      Spread(team, 0, a.cols, [&](Index j) { a(k, j) /= pivot; });
      team.Sync();
    }
    return true;
  }

  // After Run has met no zero pivot. `arena` has room for a SingularityTest.
  template <class Team>
  __device__ Verdict<T> Judge(const Team&, const Eliminate<gpu, T>& job, Index item,
                              TeamArena<T>& arena) const {
    if (job.rcond == 0) return {true, false};
    const SingularityTest<T, T> test(arena, a.rows, job.rcond);
    const TeamAlgebra<Team, T> algebra;
    const Matrix<T> original = AsMatrix(job.a, item), order = RowMajor(row_order, 1, a.rows);
    return job.inverts ? test(algebra, original, InverseFactors<T>{a, order})
                       : test(algebra, original, LuFactors<T>{a, order});
  }

  __device__ Index RowOfInput(Index i) const { return static_cast<Index>(row_order[i]); }

  __device__ void Deliver(const Eliminate<gpu, T>& job, Index item, Index i, Index j,
                          bool regular) const {
    const Index row = item * a.rows + i;
    job.result.Put(row * a.cols + (job.inverts ? RowOfInput(j) : j), regular ? a(i, j) : T{NAN});
    if (j == 0) job.order.Put(row, row_order[i]);
  }

  template <class U>
  __device__ static void Swap(U& x, U& y) {
    const U old_x = x;
    x = y;
    y = old_x;
  }

  Matrix<T> a;
  T* factors;
  T* row_order;  // Which row of the input each row is.
};

template <class T>
Index EliminateInTeams(const Eliminate<gpu, T>& job, const Device& device) {
  const Index n = job.a.size(1);
  const auto scratch = CarveWorkspace(device, [&](Arena& arena) {
    TeamArena<T> measure;
    Elimination<T>(measure, n, n);
    SingularityTest<T, T>(measure, n, job.rcond);
    return std::pair{FirstIndex(arena, job.check),
                     TeamPlan<T>(arena, device, job.a.size(0), n, n, measure)};
  });
  const FirstIndex singular = scratch.first;
  singular.Reset(device);
  scratch.second.Run(device, [=] __device__(auto team, Index item, TeamArena<T>& arena) {
    const Elimination<T> work(arena, n, n);
    TeamAlgebra<decltype(team), T>().Copy(AsMatrix(job.a, item), work.a);
    const bool regular =
        work.Run(team, job.inverts, 0) && !work.Judge(team, job, item, arena).singular;
    if (!regular && team.rank() == 0) singular.Report(item);
    SpreadMatrix(team, n, n, [&](Index i, Index j) { work.Deliver(job, item, i, j, regular); });
  });
  return singular.Read(device);
}

// What either algorithm for large matrices leaves behind.
template <class T>
struct Eliminated {
  Eliminated(RunArena& arena, Index n, bool check)
      : whole(arena, n, n),
        test_memory(arena.TakeMatrix<T>(1, SingularityTest<T, T>::Size(n))),
        failed(arena.Take<int>(1)),
        singular(arena.shared(), check) {}

  Elimination<T> whole;
  Matrix<T> test_memory;
  int* failed;  // Not 0 after a zero pivot, and then for any matrix whose result is NaN.
  FirstIndex singular;
};

// A matrix that is not finite gives NaN, whatever has become of it, and is not called singular.
template <class T>
void JudgeAndDeliver(const DeviceAlgebra<T>& algebra, const Eliminate<gpu, T>& job,
                     Index first_item, const Eliminated<T>& run) {
  const Index n = job.a.size(1);
  ForEach<Block>(algebra.device, algebra.count, [=] __device__(Block team, Index item) {
    TeamArena<T> arena(run.test_memory.Item(item).data);
    const Verdict<T> verdict =
        run.failed[item] != 0 ? Verdict<T>{false, true}
                              : run.whole.Item(item).Judge(team, job, first_item + item, arena);
    if (verdict.regular) return;
    const T* const a = AsMatrix(job.a, first_item + item).data;
    int finite = 1;
    Spread(team, 0, n * n, [&](Index i) { finite &= std::isfinite(a[i]); });
    finite = Min(team, finite);  // By now all have read the flag.
    if (team.rank() != 0) return;
    run.failed[item] = verdict.singular || !finite;
    if (verdict.singular && finite) run.singular.Report(first_item + item);
  });
  ForEachElement(algebra.device, algebra.count, n, n, [=] __device__(Index item, Index i, Index j) {
    run.whole.Item(item).Deliver(job, first_item + item, i, j, run.failed[item] == 0);
  });
}

template <class T>
struct Blocked : Eliminated<T> {
  Blocked(RunArena& arena, const Panels& panels, Index n, bool check)
      : Eliminated<T>(arena, n, check),
        panels(panels),
        panel(arena, n, panels.width),
        pivot_rows(arena.TakeMatrix<T>(panels.width, n)) {}

  Panels panels;
  Elimination<T> panel;
  Matrix<T> pivot_rows;
};

// One block eliminates a panel of columns by itself. For an inverse, blocked.panel then holds the
// matrix of those steps, and the columns are cleared for it to be added.
template <class T>
void EliminatePanel(const DeviceAlgebra<T>& algebra, const Blocked<T>& blocked, bool inverts,
                    Index first, Index width) {
  blocked.panels.ForEach(algebra, [=] __device__(Block team, Index item) {
    const Elimination<T> whole = blocked.whole.Item(item);
    Elimination<T> panel = blocked.panel.Item(item);
    const Matrix<T> home = whole.a.Cols(first, width), steps = panel.a.Cols(0, width);
    panel.a = blocked.panels.Place(steps);
    TeamAlgebra<Block, T>().Copy(home, panel.a);
    const bool regular = panel.Run(team, inverts, first);
    if (team.rank() == 0 && (first == 0 || !regular)) blocked.failed[item] = !regular;
    SpreadMatrix(team, home.rows, width, [&](Index i, Index j) {
      if (inverts) steps(i, j) = panel.a(i, j);
      home(i, j) = inverts ? 0 : panel.a(i, j);
    });
    Spread(team, 0, home.rows, [&](Index i) {
      whole.factors[i] = first == 0 ? panel.row_order[i] : whole.row_order[panel.RowOfInput(i)];
    });
    team.Sync();
    Spread(team, 0, home.rows, [&](Index i) { whole.row_order[i] = whole.factors[i]; });
  });
}

// Does a panel's swaps to the other columns. A row from below it changes places with one of its
// own, so two passes do. For an inverse, the pivots' rows stay aside, with an identity in the
// panel's place, and zeros are left of them.
template <class T>
void SwapRows(const DeviceAlgebra<T>& algebra, const Blocked<T>& blocked, bool inverts, Index first,
              Index width) {
  const Matrix<T> all = blocked.whole.a, aside = blocked.pivot_rows;
  const Index end = first + width;
  ForEachElement(algebra.device, algebra.count, width, all.cols,
                 [=] __device__(Index item, Index i, Index j) {
                   const Matrix<T> a = all.Item(item);
                   const Elimination<T> panel = blocked.panel.Item(item);
                   const Index source = panel.RowOfInput(first + i);
                   const bool in_panel = j >= first && j < end;
                   aside.Item(item)(i, j) = in_panel ? j == first + i : a(source, j);
                   if (!in_panel && source >= end) a(source, j) = a(panel.RowOfInput(source), j);
                 });
  ForEachElement(algebra.device, algebra.count, width, all.cols,
                 [=] __device__(Index item, Index i, Index j) {
                   if (j >= first && j < end) return;
                   all.Item(item)(first + i, j) = inverts ? 0 : aside.Item(item)(i, j);
                 });
}

// The rows below lose (L21 inverse(L11)) A12, and not L21 (inverse(L11) A12): for a row that equals
// a pivot's, the bracket is exactly a unit vector, and the row cancels exactly.
template <class T>
void ApplyLuPanel(const DeviceAlgebra<T>& algebra, const Matrix<T>& a, Index first, Index width,
                  const Matrix<T>& buffer) {
  const Index end = first + width, rest = a.rows - end;
  const Matrix<T> l11 = a.Block(first, first, width, width), a12 = a.Block(first, end, width, rest);
  const Matrix<T> steps = buffer.Cols(0, rest);
  algebra.Copy(a.Block(end, first, rest, width).Transposed(), steps);
  algebra.Solve(l11.Transposed(), Triangle::UnitLower().Transposed(), steps);
  algebra.Multiply(steps.Transposed(), a12, a.Block(end, end, rest, rest), Update<T>::Subtract());
  algebra.Solve(l11, Triangle::UnitLower(), a12);
}

template <class T>
void EliminateRun(const DeviceAlgebra<T>& algebra, const Eliminate<gpu, T>& job, Index first_item,
                  const Blocked<T>& blocked) {
  const Matrix<T> a = blocked.whole.a;
  algebra.Copy(AsMatrix(job.a, first_item), a);
  for (Index first = 0; first < a.rows; first += blocked.panels.width) {
    const Index width = std::min(blocked.panels.width, a.rows - first);
    const Matrix<T> pivot_rows = blocked.pivot_rows.Rows(0, width);
    EliminatePanel(algebra, blocked, job.inverts, first, width);
    SwapRows(algebra, blocked, job.inverts, first, width);
    if (job.inverts) {
      algebra.Multiply(blocked.panel.a.Cols(0, width), pivot_rows, a, Update<T>::Add());
    } else {
      ApplyLuPanel(algebra, a, first, width, pivot_rows);
    }
  }
}

// cuSOLVER factorises, and an inverse is then the solution for the identity.
template <class T>
struct OneByOne : Eliminated<T> {
  OneByOne(RunArena& arena, Index solver_work, Index n, bool check)
      : Eliminated<T>(arena, n, check),
        solver(arena.shared(), solver_work),
        lu(arena.TakeMatrix<T>(n, n).Transposed()),
        swaps(arena.Take<int>(n)) {}

  Solver<T> solver;
  Matrix<T> lu;
  int* swaps;
};

// Follows row i back through LAPACK's swaps. Whatever a NaN has made of those, it stays a row.
__device__ Index RowBeforeSwaps(const int* swaps, Index rows, Index i) {
  for (Index k = i; k >= 0; --k) {
    const Index other = swaps[k] - 1;
    if (other > k && other < rows) i = i == k ? other : i == other ? k : i;
  }
  return i;
}

template <class T>
void EliminateRun(const DeviceAlgebra<T>& algebra, const Eliminate<gpu, T>& job, Index first_item,
                  const OneByOne<T>& run) {
  const Matrix<T> lu = run.lu;
  const Index n = lu.rows;
  const bool inverts = job.inverts;
  algebra.Copy(AsMatrix(job.a, first_item), lu);
  for (Index item = 0; item < algebra.count; ++item) {
    run.solver.FactoriseLu(algebra.device, lu.Item(item), run.swaps + item * n, run.failed + item);
  }
  ForEach<Thread>(algebra.device, algebra.count * n, [=] __device__(Thread, Index i) {
    run.whole.row_order[i] = static_cast<T>(RowBeforeSwaps(run.swaps + i / n * n, n, i % n));
  });
  ForEachElement(algebra.device, algebra.count, n, n, [=] __device__(Index item, Index i, Index j) {
    run.whole.a.Item(item)(i, j) = inverts ? i == j : lu.Item(item)(i, j);
  });
  if (!inverts) return;
  algebra.Solve(lu, Triangle::UnitLower(), run.whole.a);
  algebra.Solve(lu, Triangle::Upper(), run.whole.a);
}

// layout(run_arena) gives either algorithm's scratch memory.
template <class T, class Layout>
Index EliminateInRuns(const Eliminate<gpu, T>& job, const Device& device, const Layout& layout) {
  const auto eliminate = [&](const auto& algebra, Index first, const auto& run) {
    if (first == 0) run.singular.Reset(device);
    EliminateRun(algebra, job, first, run);
    JudgeAndDeliver(algebra, job, first, run);
  };
  return InRuns<T>(device, job.a.size(0), layout, eliminate).singular.Read(device);
}

template <class T>
Index EliminateLarge(const Eliminate<gpu, T>& job, const Device& device) {
  const Index n = job.a.size(1);
  // Without rcond only an exact zero shows a singular matrix, and in cuSOLVER equal rows need not
  // leave one.
  if (job.rcond > 0 && SuitsSolver(job.a.size(0), n, n)) {
    const Index work = Solver<T>::WorkForLu(device, n);
    return EliminateInRuns(job, device,
                           [&](RunArena& arena) { return OneByOne<T>(arena, work, n, job.check); });
  }
  const Panels panels(device, n, n, sizeof(T));
  return EliminateInRuns(job, device,
                         [&](RunArena& arena) { return Blocked<T>(arena, panels, n, job.check); });
}

template <class T>
void Run(const Eliminate<gpu, T>& job, const Device& device) {
  *job.first_singular = kNoIndex;
  if (ElementCount(job.a) == 0) return;
  *job.first_singular = IsTooLargeForTeams(job.a.size(1), job.a.size(2))
                            ? EliminateLarge(job, device)
                            : EliminateInTeams(job, device);
}

MXOP_ON_EITHER_SIDE
template <class Algebra, class T>
MXOP_SHARED void Differentiate(const Algebra& algebra, const InvBackward<gpu, T>& job, Index item,
                               const Matrix<T>& product) {
  InverseGradient(algebra, AsMatrix(job.inverse, item), AsMatrix(job.inverse_grad, item), product,
                  AsMatrix(job.a_grad.tensor, item), job.a_grad.adds());
}

template <class T>
struct GradientScratch {
  MXOP_SHARED GradientScratch(TeamArena<T>& arena, Index n, Index)
      : product(arena.template TakeMatrix<T>(n, n)) {}
  Matrix<T> product;
};

template <class T>
void Run(const InvBackward<gpu, T>& job, const Device& device) {
  const Index matrices = job.inverse.size(0), n = job.inverse.size(1);
  if (!job.a_grad.wanted() || ElementCount(job.inverse) == 0) return;
  if (n <= kLargestInverseGradientInTeams) {
    const TeamPlan<T> teams = CarveWorkspace(device, [&](Arena& arena) {
      return PlanTeams<GradientScratch<T>, T>(arena, device, matrices, n, n);
    });
    teams.Run(device, [=] __device__(auto team, Index item, TeamArena<T>& arena) {
      Differentiate(TeamAlgebra<decltype(team), T>(), job, item,
                    GradientScratch<T>(arena, n, n).product);
    });
    return;
  }
  InRuns<T>(
      device, matrices, [&](RunArena& arena) { return arena.TakeMatrix<T>(n, n); },
      [&](const auto& algebra, Index first, const Matrix<T>& product) {
        Differentiate(algebra, job, first, product);
      });
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(Eliminate)
MXOP_CUDA_KERNEL(InvBackward)
