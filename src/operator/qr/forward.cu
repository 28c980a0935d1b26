// Householder QR on the transpose, so that columns are contiguous. Reflectors stay below R's
// diagonal, with their leading 1 implied.
#include "kernel/cuda/batch.h"
#include "kernel/cuda/rows.h"
#include "operator/qr/qr.h"

namespace mxop::cuda {
namespace {

// The power of two that brings `magnitude` near 1. It and its inverse are normal numbers.
template <class T>
__device__ T NormalisingPowerOfTwo(T magnitude) {
  constexpr T kSmallest = std::numeric_limits<T>::min();
  return std::scalbn(T{1}, -std::ilogb(std::fmin(std::fmax(magnitude, kSmallest), 1 / kSmallest)));
}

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

  // Scaling a column of A scales that of R, and nothing else.
  template <class Team>
  __device__ void NormaliseColumn(const Team& team, Index j) const {
    const T scale = NormalisingPowerOfTwo(LargestMagnitude(team, columns.Row(j), columns.cols));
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
    const T scale = NormalisingPowerOfTwo(std::fmax(largest_in_tail, std::fabs(columns(j, j))));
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
  __device__ Index EndOfNonzeroColumns(const Team& team, Index j, Index reach) const {
    Index end = 0;
    SpreadMatrix(team, reach - j - 1, ends[j] - j, [&](Index col, Index i) {
      if (columns(j + 1 + col, j + i) != 0) end = j + 2 + col;
    });
    end = Max(team, end);
    team.Sync();  // All have read the columns.
    return end;
  }

  // Finds reflectors [first, end), and applies them to the columns before `reach`.
  template <class Team>
  __device__ void Factorise(const Team& team, Index first, Index end, Index reach) const {
    int like_lapack = 0;
    Spread(team, first, end, [&](Index j) { like_lapack |= IsNegativeZero(columns(j, j)); });
    like_lapack = Max(team, like_lapack);
    for (Index j = first; j < end; ++j) {
      FindReflector(team, j);
      SpreadOverParts(team, j + 1, like_lapack ? EndOfNonzeroColumns(team, j, reach) : reach,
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
  work.Factorise(team, 0, work.steps, n);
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
    return PlanTeams<Householder<T>, T>(arena, job.a.size(0), m, n, q_cols);
  });
  teams.Run(device, [=] __device__(auto team, Index item, TeamArena<T>& arena) {
    FactoriseOne(team, job, item, Householder<T>(arena, m, n, q_cols));
  });
}

// One block finds a panel's reflectors, the rows of V. Together they make I - V^T T V, as in
// householder_cpu.h, which cuBLAS applies to all other columns.
constexpr Index kPanel = 32;

template <class T>
struct Blocked {
  Blocked(Arena& arena, Index m, Index n, Index q_cols)
      : work(arena, m, n, q_cols),
        v(arena.TakeMatrix<T>(work.steps, m)),
        t(arena.TakeMatrix<T>(work.steps, kPanel)),
        dots(arena.TakeMatrix<T>(std::max(n, q_cols), kPanel)),
        weights(arena.TakeMatrix<T>(dots.rows, kPanel)) {}

  Index Width(Index first) const { return std::min(+kPanel, work.steps - first); }
  Matrix<T> PanelV(Index first) const {
    return v.Block(first, first, Width(first), v.cols - first);
  }
  Matrix<T> PanelT(Index first) const { return t.Block(first, 0, Width(first), Width(first)); }

  // X -= X V^T middle V for the rows X of `all` from `first_row` on.
  void ReflectBlock(const Device& device, Index first, const Matrix<T>& middle,
                    const Matrix<T>& all, Index first_row) const {
    const Matrix<T> x = all.Block(first_row, first, all.rows - first_row, all.cols - first);
    const Matrix<T> xv = dots.Block(0, 0, x.rows, Width(first)),
                    xvt = weights.Block(0, 0, x.rows, Width(first));
    Gemm(device, x, PanelV(first).Transposed(), xv);
    Gemm(device, xv, middle, xvt);
    Gemm(device, xvt, PanelV(first), x, Update<T>::Subtract());
  }

  Householder<T> work;
  Matrix<T> v, t, dots, weights;
};

template <class T>
void FactorisePanel(const Blocked<T>& blocked, Index first, const Device& device) {
  const Householder<T> work = blocked.work;
  const Index width = blocked.Width(first), end = first + width;
  const Matrix<T> v = blocked.PanelV(first), t = blocked.PanelT(first),
                  gram = blocked.dots.Block(0, 0, width, width);
  ForEach<Block>(device, 1,
                 [=] __device__(Block block, Index) { work.Factorise(block, first, end, end); });
  Assign(device, v,
         [=] __device__(Index j, Index i) { return work.Direction(first + j, first + i); });
  Gemm(device, v, v.Transposed(), gram);
  // Column j of T is -tau_j T V v_j above the diagonal. Its rows do not depend on each other.
  ForEach<Thread>(device, width, [=] __device__(Thread, Index i) {
    for (Index j = 0; j < width; ++j) {
      T sum = 0;
      for (Index l = i; l < j; ++l) sum += t(i, l) * gram(l, j);
      t(i, j) = work.tau[first + j] * (i == j ? 1 : -sum);
    }
  });
  blocked.ReflectBlock(device, first, t, work.columns, end);
}

template <class T>
void FactoriseInBlocks(const QrForward<gpu, T>& job, const Device& device) {
  const Blocked<T> blocked = CarveWorkspace(device, [&](Arena& arena) {
    return Blocked<T>(arena, job.m(), job.n(), job.q.tensor.size(2));
  });
  const Householder<T> work = blocked.work;
  const bool positive = job.positive;
  for (Index item = 0; item < job.a.size(0); ++item) {
    Copy(device, job.A(item).Transposed(), work.columns);
    ForEach<Warp>(device, work.columns.rows,
                  [=] __device__(Warp warp, Index j) { work.NormaliseColumn(warp, j); });
    for (Index first = 0; first < work.steps; first += kPanel)
      FactorisePanel(blocked, first, device);
    if (job.r.wanted()) {
      const Matrix<T> r = AsMatrix(job.r.tensor, item);
      const auto update = Update<T>::AddIf(job.r.adds());
      Assign(device, r, [=] __device__(Index i, Index j) {
        return update.Apply(work.R(positive, i, j), r(i, j));
      });
    }
    if (!job.q.wanted()) continue;
    Assign(device, work.q_columns,
           [=] __device__(Index j, Index i) { return i == j ? work.Sign(positive, j) : 0; });
    for (Index first = RoundUp(work.steps, kPanel) - kPanel; first >= 0; first -= kPanel) {
      blocked.ReflectBlock(device, first, blocked.PanelT(first).Transposed(), work.q_columns,
                           first);
    }
    Copy(device, work.q_columns.Transposed(), AsMatrix(job.q.tensor, item),
         Update<T>::AddIf(job.q.adds()));
  }
}

template <class T>
void Run(const QrForward<gpu, T>& job, const Device& device) {
  const Index matrices = job.a.size(0), m = job.m();
  if (matrices == 0 || m == 0) return;
  // A complete Q may be larger than A.
  const bool whole_device =
      PreferWholeDevice(matrices, m, std::max<Index>(job.n(), job.q.tensor.size(2)));
  whole_device ? FactoriseInBlocks(job, device) : FactoriseInTeams(job, device);
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(QrForward)
