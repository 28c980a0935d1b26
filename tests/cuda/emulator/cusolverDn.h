// Stands in for cuSOLVER's QR and LU, with LAPACK's results and its checks of the arguments.
//
// cuSOLVER promises nothing for input that is not finite, and its LU is known to lose a NaN. So
// here every such element is lost.
#pragma once

#include <deque>

#include "cuda_runtime.h"
#include "lapack.h"

enum cusolverStatus_t {
  CUSOLVER_STATUS_SUCCESS,
  CUSOLVER_STATUS_NOT_INITIALIZED,
  CUSOLVER_STATUS_ALLOC_FAILED,
  CUSOLVER_STATUS_INVALID_VALUE,
  CUSOLVER_STATUS_ARCH_MISMATCH,
  CUSOLVER_STATUS_EXECUTION_FAILED = 6
};
struct cusolverDnContext {
  int device;
  cudaStream_t stream;
};
using cusolverDnHandle_t = cusolverDnContext*;

inline cusolverStatus_t cusolverDnCreate(cusolverDnHandle_t* handle) {
  using namespace emulator;
  if (const int failure = Note(Event::kSolverHandle)) return static_cast<cusolverStatus_t>(failure);
  static auto& contexts = *new std::deque<cusolverDnContext>;  // In use until the last thread ends.
  const DeviceAccess one_at_a_time;
  *handle = &contexts.emplace_back(cusolverDnContext{CurrentDevice(), nullptr});
  return CUSOLVER_STATUS_SUCCESS;
}

inline cusolverStatus_t cusolverDnSetStream(cusolverDnHandle_t handle, cudaStream_t stream) {
  if (handle == nullptr) return CUSOLVER_STATUS_NOT_INITIALIZED;
  handle->stream = stream;
  return CUSOLVER_STATUS_SUCCESS;
}

namespace emulator::solver {

// A call's sizes. The workspaces are arbitrary, but differ, so that each must be asked for.
struct Sizes {
  static Sizes OfGeqrf(int m, int n, int lda) { return {m, n, lda, 32 * n}; }
  static Sizes OfOrgqr(int m, int n, int k, int lda) {
    return {m, n, lda, m + k, m >= n && n >= k && k >= 0};
  }
  static Sizes OfGetrf(int m, int n, int lda) { return {m, n, lda, m + n}; }

  cusolverStatus_t Check(cusolverDnHandle_t handle) const {
    if (handle == nullptr) return CUSOLVER_STATUS_NOT_INITIALIZED;
    if (handle->device != CurrentDevice()) Stop("the cuSOLVER handle is not the current device's");
    const bool valid = in_order && m >= 0 && n >= 0 && lda >= std::max(1, m);
    return valid ? CUSOLVER_STATUS_SUCCESS : CUSOLVER_STATUS_INVALID_VALUE;
  }

  cusolverStatus_t Measure(cusolverDnHandle_t handle, int* result) const {
    *result = work;
    return Check(handle);
  }

  int m, n, lda, work;
  bool in_order = true;
};

// `vector` is tau or the pivots, and compute() returns the info.
template <class T, class Compute>
cusolverStatus_t Run(cusolverDnHandle_t handle, Sizes sizes, T* a, const void* vector, T* work,
                     int work_size, int* info, Compute compute) {
  if (const cusolverStatus_t status = sizes.Check(handle)) return status;
  if (work_size < sizes.work) return CUSOLVER_STATUS_INVALID_VALUE;
  RequireInPlace(handle->stream, {a, vector, work, info});
  if (const int failure = Note(Event::kFactorisation))
    return static_cast<cusolverStatus_t>(failure);
  if (SkipsWork()) return CUSOLVER_STATUS_SUCCESS;
  const DeviceAccess access;
  std::fill_n(work, work_size, NAN);
  for (long j = 0; j < sizes.n; ++j) {
    T* const column = a + j * sizes.lda;
    std::replace_if(column, column + sizes.m, [](T x) { return !std::isfinite(x); }, 0);
  }
  *info = compute();
  return CUSOLVER_STATUS_SUCCESS;
}

template <class T>
cusolverStatus_t MeasureGeqrf(cusolverDnHandle_t handle, int m, int n, T*, int lda, int* work) {
  return Sizes::OfGeqrf(m, n, lda).Measure(handle, work);
}

template <class T>
cusolverStatus_t Geqrf(cusolverDnHandle_t handle, int m, int n, T* a, int lda, T* tau, T* work,
                       int work_size, int* info) {
  return Run(handle, Sizes::OfGeqrf(m, n, lda), a, tau, work, work_size, info,
             [&] { return lapack::Geqrf(m, n, a, lda, tau), 0; });
}

template <class T>
cusolverStatus_t MeasureOrgqr(cusolverDnHandle_t handle, int m, int n, int k, const T*, int lda,
                              const T*, int* work) {
  return Sizes::OfOrgqr(m, n, k, lda).Measure(handle, work);
}

template <class T>
cusolverStatus_t Orgqr(cusolverDnHandle_t handle, int m, int n, int k, T* a, int lda, const T* tau,
                       T* work, int work_size, int* info) {
  return Run(handle, Sizes::OfOrgqr(m, n, k, lda), a, tau, work, work_size, info,
             [&] { return lapack::Orgqr(m, n, k, a, lda, tau), 0; });
}

template <class T>
cusolverStatus_t MeasureGetrf(cusolverDnHandle_t handle, int m, int n, T*, int lda, int* work) {
  return Sizes::OfGetrf(m, n, lda).Measure(handle, work);
}

// It is not told the size of its workspace.
template <class T>
cusolverStatus_t Getrf(cusolverDnHandle_t handle, int m, int n, T* a, int lda, T* work, int* swaps,
                       int* info) {
  const Sizes sizes = Sizes::OfGetrf(m, n, lda);
  return Run(handle, sizes, a, swaps, work, sizes.work, info,
             [&] { return lapack::Getrf(m, n, a, lda, swaps); });
}

}  // namespace emulator::solver

#define MXOP_SOLVER_FUNCTION(name, Name)                                   \
  inline constexpr auto cusolverDnS##name = emulator::solver::Name<float>; \
  inline constexpr auto cusolverDnD##name = emulator::solver::Name<double>;

MXOP_SOLVER_FUNCTION(geqrf_bufferSize, MeasureGeqrf)
MXOP_SOLVER_FUNCTION(geqrf, Geqrf)
MXOP_SOLVER_FUNCTION(orgqr_bufferSize, MeasureOrgqr)
MXOP_SOLVER_FUNCTION(orgqr, Orgqr)
MXOP_SOLVER_FUNCTION(getrf_bufferSize, MeasureGetrf)
MXOP_SOLVER_FUNCTION(getrf, Getrf)

#undef MXOP_SOLVER_FUNCTION
