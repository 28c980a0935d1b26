// Only calls that are the same from CUDA 11.0 to 13: a build with CUDA 12 runs with MXNet's
// cuSOLVER, which has the same SONAME. These calls have no TF32 mode, and the emulated arithmetic
// of CUDA 13 is off in a new handle.
#include <cusolverDn.h>

#include "kernel/cuda/blocked.h"
#include "kernel/cuda/library.h"
#include "kernel/cuda/solver.h"

namespace mxop::cuda {
namespace {

constexpr Library<cusolverDnHandle_t, cusolverStatus_t> kSolver{"cuSOLVER",
                                                                cusolverDnCreate,
                                                                cusolverDnSetStream,
                                                                CUSOLVER_STATUS_SUCCESS,
                                                                CUSOLVER_STATUS_NOT_INITIALIZED,
                                                                CUSOLVER_STATUS_ALLOC_FAILED,
                                                                CUSOLVER_STATUS_ARCH_MISMATCH,
                                                                CUSOLVER_STATUS_EXECUTION_FAILED};

// Calls T's form of a function. SuitsSolver has seen to it that all sizes fit an int.
template <class T, class Single, class Double, class... Arguments>
void Call(const Device& device, const char* action, Single for_float, Double for_double,
          Arguments... arguments) {
  const auto function = std::get<std::is_same_v<T, double>>(std::pair{for_float, for_double});
  kSolver.Check(function(kSolver.HandleFor(device), arguments...), action);
}

// The same for a function that measures the workspace. Those read no array.
template <class T, class... Arguments>
Index Measure(const Device& device, Arguments... arguments) {
  int work = 0;
  Call<T>(device, "measuring its workspace", arguments..., &work);
  Require(work >= 0, "cuSOLVER cannot count the workspace for so large a matrix");
  return work;
}

}  // namespace

bool SuitsSolver(Index matrices, Index rows, Index cols) {
  // It counts in ints, and unchecked: orgqr's workspace is reported to overflow from about 2^24
  // rows on. Each limit is half of what would fit.
  constexpr Index kMostRows = 1 << 23, kMostElements = 1 << 30;
  return rows <= kMostRows && rows * cols <= kMostElements &&
         matrices <= rows / kShortestForSolver / matrices;
}

template <class T>
Index Solver<T>::WorkForQr(const Device& device, Index rows, Index cols, Index q_cols) {
  const Index stride = RunArena::StrideFor<T>(rows);
  return std::max(Measure<T>(device, cusolverDnSgeqrf_bufferSize, cusolverDnDgeqrf_bufferSize, rows,
                             cols, nullptr, stride),
                  Measure<T>(device, cusolverDnSorgqr_bufferSize, cusolverDnDorgqr_bufferSize, rows,
                             q_cols, std::min(rows, cols), nullptr, stride, nullptr));
}

template <class T>
Index Solver<T>::WorkForLu(const Device& device, Index n) {
  return Measure<T>(device, cusolverDnSgetrf_bufferSize, cusolverDnDgetrf_bufferSize, n, n, nullptr,
                    RunArena::StrideFor<T>(n));
}

template <class T>
Solver<T>::Solver(Arena& arena, Index work)
    : work_size_(static_cast<int>(work)), info_(arena.Take<int>(1)) {
  constexpr Index kAlignment = 256;  // That of cudaMalloc, which cuSOLVER may count on.
  const auto address = reinterpret_cast<Index>(arena.Take<char>(work * sizeof(T) + kAlignment));
  work_ = reinterpret_cast<T*>(RoundUp(address, kAlignment));
}

template <class T>
void Solver<T>::FactoriseQr(const Device& device, const Matrix<T>& a, T* tau) const {
  Call<T>(device, "factorising", cusolverDnSgeqrf, cusolverDnDgeqrf, a.rows, a.cols, a.data,
          a.col_stride, tau, work_, work_size_, info_);
}

template <class T>
void Solver<T>::FormQ(const Device& device, const Matrix<T>& q, Index reflectors,
                      const T* tau) const {
  Call<T>(device, "forming Q", cusolverDnSorgqr, cusolverDnDorgqr, q.rows, q.cols, reflectors,
          q.data, q.col_stride, tau, work_, work_size_, info_);
}

template <class T>
void Solver<T>::FactoriseLu(const Device& device, const Matrix<T>& a, int* swaps,
                            int* zero_pivot) const {
  Call<T>(device, "factorising", cusolverDnSgetrf, cusolverDnDgetrf, a.rows, a.cols, a.data,
          a.col_stride, work_, swaps, zero_pivot);
}

template class Solver<float>;
template class Solver<double>;

}  // namespace mxop::cuda
