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
  __device__ bool Run(const Team& team, Index first, Index end) const {
    for (Index k = first; k < end; ++k) {
      const Index other = FindPivot(team, k);
      const T pivot = a(other, k);
      if (pivot == 0) return false;
      team.Sync();
      Spread(team, 0, a.cols, [&](Index j) { Swap(a(k, j), a(other, j)); });
      if (team.rank() == 0) Swap(row_order[k], row_order[other]);
      team.Sync();
      Spread(team, 0, a.rows, [&](Index i) {
        factors[i] = a(i, k) / pivot;
        a(i, k) = i == k ? 1 : 0;
      });
      team.Sync();
      SpreadMatrix(team, a.rows, end - first, [&](Index i, Index j) {
        if (i != k) a(i, first + j) -= factors[i] * a(k, first + j);
      });
      team.Sync();
      Spread(team, first, end, [&](Index j) { a(k, j) /= pivot; });
      team.Sync();
    }
    return true;
  }

  __device__ void Deliver(const InvForward<gpu, T>& job, Index item, Index i, Index j,
                          bool regular) const {
    job.inverse.Put((item * a.rows + i) * a.cols + row_order[j], regular ? a(i, j) : T{NAN});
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
Index InvertInTeams(const InvForward<gpu, T>& job, const Device& device) {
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
    const bool regular = work.Run(team, 0, n);
    if (!regular && team.rank() == 0) singular.Report(item);
    SpreadMatrix(team, n, n, [&](Index i, Index j) { work.Deliver(job, item, i, j, regular); });
  });
  return singular.Read(device);
}

// One block eliminates a panel of columns. What the panel then holds is the matrix that does the
// same steps to all other columns, in one product.
template <class T>
Index InvertInBlocks(const InvForward<gpu, T>& job, const Device& device) {
  constexpr Index kPanel = 32;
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
        if (work.Run(block, first, end) || block.rank() != 0) return;
        zero_pivot.Report(first);
        singular.Report(item);
      });
      const Matrix<T> pivot_rows = std::get<1>(scratch).Rows(0, width);
      Copy(device, work.a.Rows(first, width), pivot_rows);
      for (const auto& [col, cols] : {std::pair{Index{0}, first}, std::pair{end, n - end}}) {
        Fill(device, work.a.Block(first, col, width, cols), T{0});
        Gemm(device, work.a.Cols(first, width), pivot_rows.Cols(col, cols), work.a.Cols(col, cols),
             Update<T>::Add());
      }
    }
    ForEach<Thread>(device, n * n, [=] __device__(Thread, Index i) {
      work.Deliver(job, item, i / n, i % n, !zero_pivot.AnyReported());
    });
  }
  return singular.Read(device);
}

template <class T>
void Run(const InvForward<gpu, T>& job, const Device& device) {
  const Index n = job.a.size(1);
  *job.first_singular = kNoIndex;
  if (ElementCount(job.a) == 0) return;
  *job.first_singular = PreferWholeDevice(job.a.size(0), n, n) ? InvertInBlocks(job, device)
                                                               : InvertInTeams(job, device);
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
  constexpr Index kLargestInTeams = 16, kProductBytes = 64 << 20;
  const Index matrices = job.inverse.size(0), n = job.inverse.size(1);
  if (!job.a_grad.wanted() || ElementCount(job.inverse) == 0) return;
  if (n <= kLargestInTeams) {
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

MXOP_CUDA_KERNEL(InvForward)
MXOP_CUDA_KERNEL(InvBackward)
