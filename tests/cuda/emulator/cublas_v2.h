// Stands in for cuBLAS's GEMM, with its column-major contract and its checks of the arguments.
#pragma once

#include <algorithm>
#include <memory>
#include <type_traits>

#include "cuda_runtime.h"
#include "formats.h"

enum cublasStatus_t {
  CUBLAS_STATUS_SUCCESS,
  CUBLAS_STATUS_NOT_INITIALIZED,
  CUBLAS_STATUS_ALLOC_FAILED = 3,
  CUBLAS_STATUS_INVALID_VALUE = 7,
  CUBLAS_STATUS_ARCH_MISMATCH,
  CUBLAS_STATUS_EXECUTION_FAILED = 13,
  CUBLAS_STATUS_NOT_SUPPORTED = 15
};
enum cudaDataType_t { CUDA_R_32F, CUDA_R_64F, CUDA_R_16F, CUDA_R_16BF = 14 };
enum cublasComputeType_t {
  CUBLAS_COMPUTE_32F = 68,
  CUBLAS_COMPUTE_64F = 70,
  CUBLAS_COMPUTE_32F_FAST_TF32 = 77
};
enum cublasGemmAlgo_t { CUBLAS_GEMM_DEFAULT = -1 };
enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T };
struct cublasContext {
  int device;
  cudaStream_t stream;
};
using cublasHandle_t = cublasContext*;

cublasStatus_t cublasCreate(cublasHandle_t* handle);

inline cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  if (handle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

namespace emulator {

// `sums` is column-major.
void MultiplyRowsByColumns(const double* rows, const double* columns, long long m, long long n,
                           long long k, double* sums);

// Copies `count` rows or columns of `length` elements. The sanitizers see each read of an operand
// once, here, instead of once for each product.
template <class In>
void Gather(const In* source, long long count, long long stride, long long length, long long step,
            double* target) {
  for (long long i = 0; i < count; ++i) {
    for (long long l = 0; l < length; ++l) *target++ = source[i * stride + l * step];
  }
}

// cuBLAS's conditions for the tensor cores' full speed, for a matrix whose columns have `length`.
template <class T>
bool IsAligned(const T* matrix, int length, int leading) {
  return (reinterpret_cast<std::uintptr_t>(matrix) | length * sizeof(T) | leading * sizeof(T)) %
             16 ==
         0;
}

// C = alpha op(A) op(B) + beta C, where op(A) is m x k and op(B) is k x n. C is not read if beta is
// 0.
template <class T, class In = T>
cublasStatus_t GemmStridedBatched(cublasHandle_t handle, cublasOperation_t transa,
                                  cublasOperation_t transb, int m, int n, int k, const T* alpha,
                                  const In* a, int lda, long long a_stride, const In* b, int ldb,
                                  long long b_stride, const T* beta, T* c, int ldc,
                                  long long c_stride, int count) {
  if (handle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  const bool plain_a = transa == CUBLAS_OP_N, plain_b = transb == CUBLAS_OP_N;
  if (m < 0 || n < 0 || k < 0 || count < 0 || lda < std::max(1, plain_a ? m : k) ||
      ldb < std::max(1, plain_b ? k : n) || ldc < std::max(1, m)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  // cuBLAS leaves the result undefined when the matrices of C overlap.
  if (count > 1 && c_stride == 0) return CUBLAS_STATUS_INVALID_VALUE;
  if (handle->device != CurrentDevice()) Stop("the cuBLAS handle is not the current device's");
  RequireInPlace(handle->stream, {a, b, c});
  if (const int failure = Note(Event::kProduct)) return static_cast<cublasStatus_t>(failure);
  if (!std::is_same_v<In, T>) {
    Note(Event::kTensorCoreProduct);
    if (!IsAligned(a, plain_a ? m : k, lda) || !IsAligned(b, plain_b ? k : n, ldb) ||
        !IsAligned(c, m, ldc)) {
      Note(Event::kUnalignedProduct);
    }
  }
  if (SkipsWork()) return CUBLAS_STATUS_SUCCESS;
  const DeviceAccess access;
  const long long a_down = plain_a ? 1 : lda, a_across = plain_a ? lda : 1;
  const long long b_down = plain_b ? 1 : ldb, b_across = plain_b ? ldb : 1;
  const std::unique_ptr<double[]> rows(new double[1ll * m * k]), columns(new double[1ll * n * k]),
      sums(new double[1ll * m * n]);
  for (long long item = 0; item < count; ++item) {
    Gather(a + item * a_stride, m, a_down, k, a_across, rows.get());
    Gather(b + item * b_stride, n, b_across, k, b_down, columns.get());
    MultiplyRowsByColumns(rows.get(), columns.get(), m, n, k, sums.get());
    const double* next = sums.get();
    for (long long j = 0; j < n; ++j) {
      for (long long i = 0; i < m; ++i) {
        const double sum = *next++;
        T& element = c[item * c_stride + i + j * ldc];
        element = *beta == 0 ? *alpha * sum : *alpha * sum + *beta * element;
      }
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace emulator

// Only for the combinations of types that the kernels use. Like cuBLAS, it takes TF32 for a
// permission, which NVIDIA_TF32_OVERRIDE=0 withdraws.
inline cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n, int k,
    const void* alpha, const void* a, cudaDataType_t a_type, int lda, long long a_stride,
    const void* b, cudaDataType_t b_type, int ldb, long long b_stride, const void* beta, void* c,
    cudaDataType_t c_type, int ldc, long long c_stride, int count, cublasComputeType_t arithmetic,
    cublasGemmAlgo_t) {
  const auto multiply = [&](auto operand, auto result) {
    using In = decltype(operand);
    using T = decltype(result);
    return emulator::GemmStridedBatched(
        handle, transa, transb, m, n, k, static_cast<const T*>(alpha), static_cast<const In*>(a),
        lda, a_stride, static_cast<const In*>(b), ldb, b_stride, static_cast<const T*>(beta),
        static_cast<T*>(c), ldc, c_stride, count);
  };
  int major = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  const bool wide = a_type == CUDA_R_64F;
  if (b_type != a_type || c_type != (wide ? CUDA_R_64F : CUDA_R_32F) ||
      (arithmetic == CUBLAS_COMPUTE_64F) != wide || (a_type == CUDA_R_16BF && major < 8)) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  if (wide) return multiply(double{}, double{});
  if (a_type == CUDA_R_16F) return multiply(emulator::Float16{}, float{});
  if (a_type == CUDA_R_16BF) return multiply(emulator::Bfloat16{}, float{});
  const char* const override = std::getenv("NVIDIA_TF32_OVERRIDE");
  const bool tf32 = arithmetic == CUBLAS_COMPUTE_32F_FAST_TF32 && major >= 8 &&
                    (override == nullptr || std::strcmp(override, "0") != 0);
  return tf32 ? multiply(emulator::Tf32{}, float{}) : multiply(float{}, float{});
}

inline cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa,
                                   cublasOperation_t transb, int m, int n, int k, const void* alpha,
                                   const void* a, cudaDataType_t a_type, int lda, const void* b,
                                   cudaDataType_t b_type, int ldb, const void* beta, void* c,
                                   cudaDataType_t c_type, int ldc, cublasComputeType_t arithmetic,
                                   cublasGemmAlgo_t algorithm) {
  return cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, a, a_type, lda, 0, b,
                                    b_type, ldb, 0, beta, c, c_type, ldc, 0, 1, arithmetic,
                                    algorithm);
}
