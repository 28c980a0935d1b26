// For an inverse, the elimination of inv.h goes on above the diagonal too (Gauss-Jordan), which
// keeps a whole team busy where triangular solves would not. Step k then also divides row k by the
// pivot, and column k, which would become a unit vector, takes the column of the inverse instead.
// In the end the row swaps are undone on the columns.
#include <tuple>

#include "kernel/cuda/batch.h"
#include "operator/inv/inv.h"

namespace mxop::cuda {
namespace {

template <class T>
struct Elimination {
  MXOP_ON_EITHER_SIDE
  template <class AnyArena>
  MXOP_SHARED Elimination(AnyArena& arena, Index n, Index)
      : a(arena.template TakeMatrix<T>(n, n)),
        factors(arena.template Take<T>(n)),
        row_order(arena.template Take<int>(n)) {}

  // The first of the largest, or a NaN.
  template <class Team>
  __device__ Index FindPivot(const Team& team, Index k) const {
    const auto size = [&](Index i) {
      return a(i, k) != a(i, k) ? T{INFINITY} : std::fabs(a(i, k));
    };
    T largest = 0;
    Spread(team, k, a.rows, [&](Index i) { largest = std::fmax(largest, size(i)); });
    largest = Max(team, largest);
    Index row = a.rows;
    Spread(team, k, a.rows, [&](Index i) { row = size(i) == largest && i < row ? i : row; });
    return Min(team, row);
  }

  // Steps [first, end) of inv.h. Whole rows are swapped, but only these columns are eliminated.
  // Returns false at a zero pivot.
  template <class Team>
  __device__ bool Run(const Team& team, bool inverts, Index first, Index end) const {
    for (Index k = first; k < end; ++k) {
      const Index other = FindPivot(team, k);
      const T pivot = a(other, k);
      if (pivot == 0) return false;
      team.Sync();
      Spread(team, 0, a.cols, [&](Index j) { Swap(a(k, j), a(other, j)); });
      if (team.rank() == 0) Swap(row_order[k], row_order[other]);
      team.Sync();
      const Index top = inverts ? 0 : k + 1, left = inverts ? first : k + 1;
      Spread(team, top, a.rows, [&](Index i) {
        factors[i] = a(i, k) / pivot;
        a(i, k) = !inverts ? factors[i] : i == k ? 1 : 0;
      });
      team.Sync();
      SpreadMatrix(team, a.rows - top, end - left, [&](Index i, Index j) {
        if (top + i != k) a(top + i, left + j) -= factors[top + i] * a(k, left + j);
      });
      team.Sync();
      if (!inverts) continue;
      Spread(team, first, end, [&](Index j) { a(k, j) /= pivot; });
      team.Sync();
    }
    return true;
  }

  __device__ void Deliver(const Eliminate<gpu, T>& job, Index item, Index i, Index j,
                          bool regular) const {
    const Index row = item * a.rows + i;
    job.result.Put(row * a.cols + (job.inverts ? row_order[j] : j), regular ? a(i, j) : T{NAN});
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
  int* row_order;  // Which row of the input each row is.
};

template <class T>
Index EliminateInTeams(const Eliminate<gpu, T>& job, const Device& device) {
  const Index n = job.a.size(1);
  const auto scratch = CarveWorkspace(device, [&](Arena& arena) {
    return std::pair{FirstIndex(arena), PlanTeams<Elimination<T>, T>(arena, job.a.size(0), n, n)};
  });
  const FirstIndex singular = scratch.first;
  singular.Reset(device);
  scratch.second.Run(device, [=] __device__(auto team, Index item, TeamArena<T>& arena) {
    const Elimination<T> work(arena, n, n);
    Spread(team, 0, n, [&](Index i) { work.row_order[i] = static_cast<int>(i); });
    TeamAlgebra<decltype(team), T>().Copy(AsMatrix(job.a, item), work.a);
    const bool regular = work.Run(team, job.inverts, 0, n);
    if (!regular && team.rank() == 0) singular.Report(item);
    SpreadMatrix(team, n, n, [&](Index i, Index j) { work.Deliver(job, item, i, j, regular); });
  });
  return singular.Read(device);
}

// Both do a panel's steps to the other columns, in one product. `buffer` is as large as its rows.

// What the panel holds is the matrix of those steps.
template <class T>
void ApplyInvertedPanel(const Matrix<T>& a, Index first, Index width, const Matrix<T>& buffer,
                        const Device& device) {
  const Index end = first + width;
  Copy(device, a.Rows(first, width), buffer);
  for (const auto& [col, cols] : {std::pair{Index{0}, first}, std::pair{end, a.cols - end}}) {
    Fill(device, a.Block(first, col, width, cols), T{0});
    Gemm(device, a.Cols(first, width), buffer.Cols(col, cols), a.Cols(col, cols), Update<T>::Add());
  }
}

// The rows below lose (L21 inverse(L11)) A12, and not L21 (inverse(L11) A12): for a row that equals
// a pivot's, the bracket is exactly a unit vector, and the row cancels exactly.
template <class T>
void ApplyLuPanel(const Matrix<T>& a, Index first, Index width, const Matrix<T>& buffer,
                  const Device& device) {
  const DeviceAlgebra<T> algebra{device};
  const Index end = first + width, rest = a.rows - end;
  const Matrix<T> l11 = a.Block(first, first, width, width), a12 = a.Block(first, end, width, rest);
  const Matrix<T> steps = buffer.Cols(0, rest);
  algebra.Copy(a.Block(end, first, rest, width).Transposed(), steps);
  algebra.Solve(l11.Transposed(), Triangle::UnitLower().Transposed(), steps);
  algebra.Multiply(steps.Transposed(), a12, a.Block(end, end, rest, rest), Update<T>::Subtract());
  algebra.Solve(l11, Triangle::UnitLower(), a12);
}

// One block eliminates a panel of columns by itself.
template <class T>
Index EliminateInBlocks(const Eliminate<gpu, T>& job, const Device& device) {
  constexpr Index kPanel = 32;
  const bool inverts = job.inverts;
  const Index n = job.a.size(1);
  const auto scratch = CarveWorkspace(device, [&](Arena& arena) {
    return std::tuple{Elimination<T>(arena, n, n), arena.TakeMatrix<T>(kPanel, n),
                      FirstIndex(arena), FirstIndex(arena)};
  });
  const Elimination<T> work = std::get<0>(scratch);
  const FirstIndex singular = std::get<2>(scratch), zero_pivot = std::get<3>(scratch);
  singular.Reset(device);
  for (Index item = 0; item < job.a.size(0); ++item) {
    zero_pivot.Reset(device);
    Copy(device, AsMatrix(job.a, item), work.a);
    ForEach<Thread>(device, n,
                    [=] __device__(Thread, Index i) { work.row_order[i] = static_cast<int>(i); });
    for (Index first = 0; first < n; first += kPanel) {
      const Index end = std::min(n, first + kPanel), width = end - first;
      ForEach<Block>(device, 1, [=] __device__(Block block, Index) {
        if (work.Run(block, inverts, first, end) || block.rank() != 0) return;
        zero_pivot.Report(first);
        singular.Report(item);
      });
      (inverts ? ApplyInvertedPanel<T> : ApplyLuPanel<T>)(work.a, first, width,
                                                          std::get<1>(scratch).Rows(0, width),
                                                          device);
    }
    ForEach<Thread>(device, n * n, [=] __device__(Thread, Index i) {
      work.Deliver(job, item, i / n, i % n, !zero_pivot.AnyReported());
    });
  }
  return singular.Read(device);
}

template <class T>
void Run(const Eliminate<gpu, T>& job, const Device& device) {
  const Index n = job.a.size(1);
  *job.first_singular = kNoIndex;
  if (ElementCount(job.a) == 0) return;
  *job.first_singular = PreferWholeDevice(job.a.size(0), n, n) ? EliminateInBlocks(job, device)
                                                               : EliminateInTeams(job, device);
}

// An algebra whose every product is repeated over a run of matrices.
template <class T>
struct RepeatedProducts {
  using Scalar = T;
  void Multiply(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c,
                Update<T> update = {}) const {
    const Index stride = c.rows * c.cols;
    Gemm(device, a, b, c, update, {count, stride, stride, stride});
  }

  const Device& device;
  Index count;
};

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
  constexpr Index kProductBytes = 64 << 20;
  const Index matrices = job.inverse.size(0), n = job.inverse.size(1);
  if (!job.a_grad.wanted() || ElementCount(job.inverse) == 0) return;
  if (n <= kLargestInverseGradientInTeams) {
    const TeamPlan<T> teams = CarveWorkspace(device, [&](Arena& arena) {
      return PlanTeams<GradientScratch<T>, T>(arena, matrices, n, n);
    });
    teams.Run(device, [=] __device__(auto team, Index item, TeamArena<T>& arena) {
      Differentiate(TeamAlgebra<decltype(team), T>(), job, item,
                    GradientScratch<T>(arena, n, n).product);
    });
    return;
  }
  const Index run = std::clamp<Index>(kProductBytes / (n * n * sizeof(T)), 1, matrices);
  T* products = CarveWorkspace(device, [&](Arena& arena) { return arena.Take<T>(run * n * n); });
  for (Index item = 0; item < matrices; item += run) {
    Differentiate(RepeatedProducts<T>{device, std::min(run, matrices - item)}, job, item,
                  RowMajor(products, n, n));
  }
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(Eliminate)
MXOP_CUDA_KERNEL(InvBackward)
