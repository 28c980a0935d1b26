// Householder QR on the transpose, so that columns are contiguous. Reflectors stay below R's
// diagonal, with their leading 1 implied.
#include "kernel/cuda/batch.h"
#include "kernel/cuda/blocked.h"
#include "kernel/cuda/rows.h"
#include "kernel/cuda/solver.h"
#include "operator/qr/qr.h"

namespace mxop::cuda {
namespace {

template <class T>
struct Householder {
  MXOP_ON_EITHER_SIDE
  template <class AnyArena>
  MXOP_SHARED Householder(AnyArena& arena, Index m, Index n, Index q_cols)
      : steps(m < n ? m : n),
        columns(arena.template TakeMatrix<T>(n, m)),
        q_columns(arena.template TakeMatrix<T>(q_cols, m)),
        tau(arena.template Take<T>(steps)),
        column_sizes(arena.template Take<T>(n)),
        ends(arena.template Take<int>(steps)) {}

  // In a RunArena.
  __device__ Householder Item(Index item) const {
    Householder work = *this;
    work.columns = columns.Item(item), work.q_columns = q_columns.Item(item);
    work.tau += item * steps, work.ends += item * steps;
    work.column_sizes += item * columns.rows;
    return work;
  }

  // The same for just these columns, from the diagonal element `first` on.
  __device__ Householder Panel(Index first, const Matrix<T>& panel) const {
    Householder work = *this;
    work.steps = panel.rows, work.columns = panel;
    work.tau += first, work.ends += first;
    return work;
  }

  // Scaling a column of A scales that of R, and nothing else.
  template <class Team>
  __device__ void NormaliseColumn(const Team& team, Index j) const {
    const T scale = 1 / PowerOfTwoBelow(LargestMagnitude(team, columns.Row(j), columns.cols));
    Spread(team, 0, columns.cols, [&](Index i) { columns(j, i) *= scale; });
    if (team.rank() == 0) column_sizes[j] = 1 / scale;
  }

  // What is left of a column may be far smaller than the column was, so it is scaled again before
  // it is squared.
  template <class Team>
  __device__ void FindReflector(const Team& team, Index j) const {
    T* const tail = columns.Row(j) + j + 1;
    const Index size = columns.cols - j - 1;
    const T largest_in_tail = LargestMagnitude(team, tail, size);
    const T scale = 1 / PowerOfTwoBelow(std::fmax(largest_in_tail, std::fabs(columns(j, j))));
    const T head = columns(j, j) * scale;
    const T squares =
        LongSum<T>(team, 0, size, [&](Index i) { return (tail[i] * scale) * (tail[i] * scale); });
    const T length = std::copysign(std::sqrt(head * head + squares), head);
    const Reflector<T> reflector = MakeReflector(head, length, largest_in_tail + squares == 0);
    int end = reflector.tau == 0 ? j : j + 1;
    Spread(team, 0, size, [&](Index i) {
      tail[i] = tail[i] * scale * reflector.tail_factor;
      if (tail[i] != 0) end = j + 2 + i;
    });
    end = Max(team, end);
    team.Sync();  // All have read the head.
    if (team.rank() == 0)
      columns(j, j) = reflector.beta / scale, tau[j] = reflector.tau, ends[j] = end;
    team.Sync();
  }

  __device__ T Direction(Index j, Index i) const { return i > j ? columns(j, i) : i == j ? 1 : 0; }

  template <class Team>
  __device__ void Reflect(const Team& team, Index j, T* column) const {
    const T dot =
        tau[j] * LongSum<T>(team, j, ends[j], [&](Index i) { return Direction(j, i) * column[i]; });
    Spread(team, j, ends[j], [&](Index i) { column[i] -= dot * Direction(j, i); });
    team.Sync();
  }

  // Within the rows of reflector j.
  template <class Team>
  __device__ Index EndOfNonzeroColumns(const Team& team, Index j) const {
    Index end = 0;
    SpreadMatrix(team, columns.rows - j - 1, ends[j] - j, [&](Index col, Index i) {
      if (columns(j + 1 + col, j + i) != 0) end = j + 2 + col;
    });
    end = Max(team, end);
    team.Sync();  // All have read the columns.
    return end;
  }

  // Finds the reflectors, and applies them to the columns.
  template <class Team>
  __device__ void Factorise(const Team& team) const {
    int like_lapack = 0;
    Spread(team, 0, steps, [&](Index j) { like_lapack |= IsNegativeZero(columns(j, j)); });
    like_lapack = Max(team, like_lapack);
    for (Index j = 0; j < steps; ++j) {
      FindReflector(team, j);
      SpreadOverParts(team, j + 1, like_lapack ? EndOfNonzeroColumns(team, j) : columns.rows,
                      [&](auto part, Index col) { Reflect(part, j, columns.Row(col)); });
      team.Sync();
    }
  }

  // The sign of row j of R and of column j of Q.
  __device__ T Sign(bool positive, Index j) const {
    return positive && j < steps ? std::copysign(T{1}, columns(j, j)) : 1;
  }

  __device__ T R(bool positive, Index i, Index j) const {
    return i <= j ? columns(j, i) * Sign(positive, i) * column_sizes[j] : 0;
  }

  Index steps;
  Matrix<T> columns, q_columns;
  T *tau, *column_sizes;
  int* ends;  // Of the rows that each reflector touches, as in LAPACK: see qr.h.
};

template <class Team, class T>
__device__ void FactoriseOne(const Team& team, const QrForward<gpu, T>& job, Index item,
                             const Householder<T>& work) {
  const TeamAlgebra<Team, T> algebra;
  const Index n = work.columns.rows;
  algebra.Copy(job.A(item), work.columns.Transposed());
  SpreadOverParts(team, 0, n, [&](auto part, Index j) { work.NormaliseColumn(part, j); });
  team.Sync();
  work.Factorise(team);
  if (job.r.wanted()) {
    const Matrix<T> r = AsMatrix(job.r.tensor, item);
    const auto update = Update<T>::AddIf(job.r.adds());
    algebra.Assign(
        r, [&](Index i, Index j) { return update.Apply(work.R(job.positive, i, j), r(i, j)); });
  }
  if (!job.q.wanted()) return;
  // Column j of Q meets only the reflectors up to j, and no other column.
  algebra.Assign(work.q_columns,
                 [&](Index j, Index i) { return i == j ? work.Sign(job.positive, j) : 0; });
  SpreadOverParts(team, 0, work.q_columns.rows, [&](auto part, Index col) {
    for (Index j = std::min(col, work.steps - 1); j >= 0; --j)
      work.Reflect(part, j, work.q_columns.Row(col));
  });
  team.Sync();
  algebra.Copy(work.q_columns.Transposed(), AsMatrix(job.q.tensor, item),
               Update<T>::AddIf(job.q.adds()));
}

template <class T>
void FactoriseInTeams(const QrForward<gpu, T>& job, const Device& device) {
  const Index m = job.m(), n = job.n(), q_cols = job.q.tensor.size(2);
  const TeamPlan<T> teams = CarveWorkspace(device, [&](Arena& arena) {
    return PlanTeams<Householder<T>, T>(arena, device, job.a.size(0), m, n, q_cols);
  });
  teams.Run(device, [=] __device__(auto team, Index item, TeamArena<T>& arena) {
    FactoriseOne(team, job, item, Householder<T>(arena, m, n, q_cols));
  });
}

// The first and the last step for large matrices.
template <class T>
void LoadColumns(const DeviceAlgebra<T>& algebra, const QrForward<gpu, T>& job, Index first_item,
                 const Householder<T>& work) {
  const Index n = work.columns.rows;
  algebra.Copy(job.A(first_item).Transposed(), work.columns);
  const auto normalise = [=] __device__(auto team, Index j) {
    work.Item(j / n).NormaliseColumn(team, j % n);
  };
  if (work.columns.cols > kLongestSum<Warp>) {
    ForEach<Block>(algebra.device, algebra.count * n, normalise);
  } else {
    ForEach<Warp>(algebra.device, algebra.count * n, normalise);
  }
}

template <class T>
void PutR(const DeviceAlgebra<T>& algebra, const QrForward<gpu, T>& job, Index first_item,
          const Householder<T>& work) {
  if (!job.r.wanted()) return;
  const Matrix<T> r = AsMatrix(job.r.tensor, first_item);
  const auto update = Update<T>::AddIf(job.r.adds());
  const bool positive = job.positive;
  ForEachElement(algebra.device, algebra.count, r.rows, r.cols,
                 [=] __device__(Index item, Index i, Index j) {
                   T& element = r.Item(item)(i, j);
                   element = update.Apply(work.Item(item).R(positive, i, j), element);
                 });
}

// One block finds a panel's reflectors, the rows of V. Together they make I - V^T T V, as in
// householder_cpu.h, which cuBLAS applies to all other columns.
template <class T>
struct Blocked {
  Blocked(RunArena& arena, const Panels& panels, Index m, Index n, Index q_cols)
      : panels(panels),
        work(arena, m, n, q_cols),
        v(arena.TakeMatrix<T>(work.steps, m)),
        t(arena.TakeMatrix<T>(work.steps, panels.width)),
        dots(arena.TakeMatrix<T>(std::max(n, q_cols), panels.width)),
        weights(arena.TakeMatrix<T>(dots.rows, panels.width)) {}

  Index Width(Index first) const { return std::min(panels.width, work.steps - first); }
  Matrix<T> PanelV(Index first) const {
    return v.Block(first, first, Width(first), v.cols - first);
  }
  Matrix<T> PanelT(Index first) const { return t.Block(first, 0, Width(first), Width(first)); }

  // X -= X V^T middle V for the rows X of `all` from `first_row` on.
  void ReflectBlock(const DeviceAlgebra<T>& algebra, Index first, const Matrix<T>& middle,
                    const Matrix<T>& all, Index first_row) const {
    const Matrix<T> x = all.Block(first_row, first, all.rows - first_row, all.cols - first);
    const Matrix<T> xv = dots.Block(0, 0, x.rows, Width(first)),
                    xvt = weights.Block(0, 0, x.rows, Width(first));
    algebra.Multiply(x, PanelV(first).Transposed(), xv);
    algebra.Multiply(xv, middle, xvt);
    algebra.Multiply(xvt, PanelV(first), x, Update<T>::Subtract());
  }

  Panels panels;
  Householder<T> work;
  Matrix<T> v, t, dots, weights;
};

template <class T>
void FactorisePanel(const DeviceAlgebra<T>& algebra, const Blocked<T>& blocked, Index first) {
  const Householder<T> work = blocked.work;
  const Panels panels = blocked.panels;
  const Index width = blocked.Width(first);
  const Matrix<T> v = blocked.PanelV(first), t = blocked.PanelT(first),
                  gram = blocked.dots.Block(0, 0, width, width);
  panels.ForEach(algebra, [=] __device__(Block team, Index item) {
    const Matrix<T> home = work.columns.Item(item).Block(first, first, width, v.cols);
    const Householder<T> panel = work.Item(item).Panel(first, panels.Place(home));
    TeamAlgebra<Block, T>().Copy(home, panel.columns);
    panel.Factorise(team);
    SpreadMatrix(team, width, v.cols, [&](Index j, Index i) {
      v.Item(item)(j, i) = panel.Direction(j, i);
      if (i <= j) home(j, i) = panel.columns(j, i);
    });
  });
  algebra.Multiply(v, v.Transposed(), gram);
  // Column j of T is -tau_j T V v_j above the diagonal. Its rows do not depend on each other.
  const auto make_t = [=] __device__(Block block, Index item) {
    const TeamAlgebra<Block, T> in_block;
    TeamArena<T> arena(SharedScratch<T>());
    const Matrix<T> dots = arena.template TakeMatrix<T>(width, width);
    const Matrix<T> rows = arena.template TakeMatrix<T>(width, width);
    const T* const tau = work.Item(item).tau + first;
    in_block.Assign(dots,
                    [&](Index i, Index j) { return i == j ? tau[j] : gram.Item(item)(i, j); });
    Spread(block, 0, width, [&](Index i) {
      for (Index j = 0; j < width; ++j) {
        T sum = 0;
        for (Index l = i; l < j; ++l) sum += rows(i, l) * dots(l, j);
        rows(i, j) = dots(j, j) * (i == j ? 1 : -sum);
      }
    });
    block.Sync();
    in_block.Copy(rows, t.Item(item));
  };
  ForEach<Block>(algebra.device, algebra.count, make_t,
                 {1, kMostBlocks, 2 * width * (width | 1) * Index{sizeof(T)}});
  blocked.ReflectBlock(algebra, first, t, work.columns, first + width);
}

template <class T>
void FactoriseRun(const DeviceAlgebra<T>& algebra, const QrForward<gpu, T>& job, Index first_item,
                  const Blocked<T>& blocked) {
  const Householder<T> work = blocked.work;
  const Index width = blocked.panels.width;
  const bool positive = job.positive;
  LoadColumns(algebra, job, first_item, work);
  for (Index first = 0; first < work.steps; first += width) FactorisePanel(algebra, blocked, first);
  PutR(algebra, job, first_item, work);
  if (!job.q.wanted()) return;
  ForEachElement(algebra.device, algebra.count, work.q_columns.rows, work.q_columns.cols,
                 [=] __device__(Index item, Index j, Index i) {
                   work.q_columns.Item(item)(j, i) = i == j ? work.Item(item).Sign(positive, j) : 0;
                 });
  for (Index first = RoundUp(work.steps, width) - width; first >= 0; first -= width) {
    blocked.ReflectBlock(algebra, first, blocked.PanelT(first).Transposed(), work.q_columns, first);
  }
  algebra.Copy(work.q_columns.Transposed(), AsMatrix(job.q.tensor, first_item),
               Update<T>::AddIf(job.q.adds()));
}

// cuSOLVER finds the reflectors of the same scaled columns, and forms Q.
template <class T>
struct OneByOne {
  OneByOne(RunArena& arena, Index solver_work, Index m, Index n, Index q_cols)
      : solver(arena.shared(), solver_work),
        work(arena, m, n, q_cols),
        not_finite(arena.Take<int>(n)),
        spoiled_from(arena.Take<unsigned long long>(1)) {}

  __device__ bool IsSpoiled(Index item, Index step) const {
    return static_cast<unsigned long long>(step) >= spoiled_from[item];
  }

  Solver<T> solver;
  Householder<T> work;
  int* not_finite;                   // For each column.
  unsigned long long* spoiled_from;  // The first such column, or all ones.
};

template <class T>
void FindNotFinite(const DeviceAlgebra<T>& algebra, const OneByOne<T>& scratch) {
  const Matrix<T> columns = scratch.work.columns;
  SetBytes(algebra.device, scratch.not_finite, algebra.count * columns.rows, 0);
  SetBytes(algebra.device, scratch.spoiled_from, algebra.count, 0xff);
  ForEachElement(algebra.device, algebra.count, columns.rows, columns.cols,
                 [=] __device__(Index item, Index j, Index i) {
                   if (std::isfinite(columns.Item(item)(j, i))) return;
                   atomicMax(scratch.not_finite + item * columns.rows + j, 1);
                   atomicMin(scratch.spoiled_from + item, j);
                 });
}

// A column that is not finite spoils its own column of R, and all that its reflector touches.
template <class T>
void FactoriseRun(const DeviceAlgebra<T>& algebra, const QrForward<gpu, T>& job, Index first_item,
                  const OneByOne<T>& scratch) {
  const Device& device = algebra.device;
  const Householder<T> work = scratch.work;
  const Index n = work.columns.rows;
  LoadColumns(algebra, job, first_item, work);
  FindNotFinite(algebra, scratch);
  for (Index item = 0; item < algebra.count; ++item) {
    scratch.solver.FactoriseQr(device, work.columns.Item(item).Transposed(),
                               work.tau + item * work.steps);
  }
  ForEachElement(device, algebra.count, n, work.steps,
                 [=] __device__(Index item, Index j, Index i) {
                   if (i <= j && (scratch.not_finite[item * n + j] || scratch.IsSpoiled(item, i)))
                     work.columns.Item(item)(j, i) = NAN;
                 });
  PutR(algebra, job, first_item, work);
  if (!job.q.wanted()) return;
  ForEachElement(device, algebra.count, work.q_columns.rows, work.q_columns.cols,
                 [=] __device__(Index item, Index j, Index i) {
                   work.q_columns.Item(item)(j, i) =
                       j < work.steps ? work.columns.Item(item)(j, i) : 0;
                 });
  for (Index item = 0; item < algebra.count; ++item) {
    scratch.solver.FormQ(device, work.q_columns.Item(item).Transposed(), work.steps,
                         work.tau + item * work.steps);
  }
  const Matrix<T> q = AsMatrix(job.q.tensor, first_item);
  const auto update = Update<T>::AddIf(job.q.adds());
  const bool positive = job.positive;
  ForEachElement(
      device, algebra.count, q.rows, q.cols, [=] __device__(Index item, Index i, Index j) {
        const Householder<T> own = work.Item(item);
        const T value =
            scratch.IsSpoiled(item, j) ? T{NAN} : own.q_columns(j, i) * own.Sign(positive, j);
        q.Item(item)(i, j) = update.Apply(value, q.Item(item)(i, j));
      });
}

template <class T>
void Run(const QrForward<gpu, T>& job, const Device& device) {
  const Index matrices = job.a.size(0), m = job.m(), n = job.n(), q_cols = job.q.tensor.size(2);
  if (matrices == 0 || m == 0) return;
  // A complete Q may be larger than A.
  if (!IsTooLargeForTeams(m, std::max(n, q_cols))) return FactoriseInTeams(job, device);
  const auto factorise = [&](const auto& algebra, Index first, const auto& scratch) {
    FactoriseRun(algebra, job, first, scratch);
  };
  if (n > 0 && SuitsSolver(matrices, m, std::max(n, q_cols))) {
    const Index work = Solver<T>::WorkForQr(device, m, n, q_cols);
    // orgqr's grows with the rows, and may be many times as large as a thin matrix.
    if (work * Index{sizeof(T)} <= MostScratchBytes()) {
      InRuns<T>(
          device, matrices, [&](RunArena& arena) { return OneByOne<T>(arena, work, m, n, q_cols); },
          factorise);
      return;
    }
  }
  const Panels panels(device, m, std::min(m, n), sizeof(T));
  InRuns<T>(
      device, matrices, [&](RunArena& arena) { return Blocked<T>(arena, panels, m, n, q_cols); },
      factorise);
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(QrForward)
