#include <cublas_v2.h>

#include "kernel/cuda/gemm.h"
#include "kernel/cuda/launch.h"
#include "kernel/cuda/library.h"

namespace mxop::cuda {
namespace {

constexpr Library<cublasHandle_t, cublasStatus_t> kBlas{"cuBLAS",
                                                        cublasCreate,
                                                        cublasSetStream,
                                                        CUBLAS_STATUS_SUCCESS,
                                                        CUBLAS_STATUS_NOT_INITIALIZED,
                                                        CUBLAS_STATUS_ALLOC_FAILED,
                                                        CUBLAS_STATUS_ARCH_MISMATCH,
                                                        CUBLAS_STATUS_EXECUTION_FAILED};

int BlasSize(Index size) {
  Require(size <= INT32_MAX, "a matrix must have fewer than 2^31 rows and columns on a GPU, got ",
          size);
  return static_cast<int>(size);
}

// The stride along an axis of one element says nothing.
template <class T>
bool IsColumnMajor(const Matrix<T>& matrix) {
  return matrix.rows == 1 || matrix.row_stride == 1;
}

// A matrix in cuBLAS's terms: a column-major one, or the transpose of one.
struct Layout {
  template <class T>
  explicit Layout(const Matrix<T>& matrix) {
    const Matrix<T> stored = IsColumnMajor(matrix) ? matrix : matrix.Transposed();
    operation = IsColumnMajor(matrix) ? CUBLAS_OP_N : CUBLAS_OP_T;
    leading = BlasSize(stored.cols == 1 ? stored.rows : stored.col_stride);
  }

  cublasOperation_t operation;
  int leading;
};

struct Types {
  cudaDataType_t operands, result;
  cublasComputeType_t arithmetic;
};

template <class In, class T>
void Multiply(const Device& device, const Matrix<In>& a, const Matrix<In>& b, const Matrix<T>& c,
              Update<T> update, Repeat repeat, Types types) {
  if (c.rows == 0 || c.cols == 0) return;
  if (a.cols == 0) {
    Matrix<T> all = c;
    all.item_stride = repeat.c_stride;
    return update.add ? void() : Fill(device, all, T{0}, repeat.count);
  }
  if (!IsColumnMajor(c)) {
    return Multiply(device, b.Transposed(), a.Transposed(), c.Transposed(), update,
                    repeat.Transposed(), types);
  }
  const Layout left(a), right(b), target(c);
  const int m = BlasSize(c.rows), n = BlasSize(c.cols), k = BlasSize(a.cols);
  const T alpha = update.factor, beta = update.add ? 1 : 0;
  const cublasHandle_t handle = kBlas.HandleFor(device);
  if (repeat.count == 1) {
    return kBlas.Check(
        cublasGemmEx(handle, left.operation, right.operation, m, n, k, &alpha, a.data,
                     types.operands, left.leading, b.data, types.operands, right.leading, &beta,
                     c.data, types.result, target.leading, types.arithmetic, CUBLAS_GEMM_DEFAULT),
        "multiplying");
  }
  // cuBLAS may put the batch on an axis of the grid that ends at 65,535.
  for (Index i = 0; i < repeat.count; i += kMostBlocks) {
    kBlas.Check(cublasGemmStridedBatchedEx(
                    handle, left.operation, right.operation, m, n, k, &alpha,
                    a.data + i * repeat.a_stride, types.operands, left.leading, repeat.a_stride,
                    b.data + i * repeat.b_stride, types.operands, right.leading, repeat.b_stride,
                    &beta, c.data + i * repeat.c_stride, types.result, target.leading,
                    repeat.c_stride, BlasSize(std::min(repeat.count - i, +kMostBlocks)),
                    types.arithmetic, CUBLAS_GEMM_DEFAULT),
                "multiplying");
  }
}

}  // namespace

Precision OnTensorCores(const Device& device, Precision precision) {
  constexpr int kVolta = 7, kAmpere = 8;
  const int needed = precision == Precision::kFloat16 ? kVolta : kAmpere;
  const bool has_it = Attribute(device, cudaDevAttrComputeCapabilityMajor) >= needed;
  return has_it ? precision : Precision::kFloat32;
}

template <class T>
void Gemm(const Device& device, const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c,
          Update<T> update, Repeat repeat, Precision precision) {
  const bool tf32 = precision == Precision::kTf32 && OnTensorCores(device, precision) == precision;
  Multiply(device, a, b, c, update, repeat,
           std::is_same_v<T, double>
               ? Types{CUDA_R_64F, CUDA_R_64F, CUBLAS_COMPUTE_64F}
               : Types{CUDA_R_32F, CUDA_R_32F,
                       tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F});
}

void Gemm(const Device& device, const Matrix<std::uint16_t>& a, const Matrix<std::uint16_t>& b,
          const Matrix<float>& c, Update<float> update, Precision precision) {
  const cudaDataType_t type = precision == Precision::kFloat16 ? CUDA_R_16F : CUDA_R_16BF;
  Multiply(device, a, b, c, update, {}, {type, CUDA_R_32F, CUBLAS_COMPUTE_32F});
}

template void Gemm(const Device&, const Matrix<float>&, const Matrix<float>&, const Matrix<float>&,
                   Update<float>, Repeat, Precision);
template void Gemm(const Device&, const Matrix<double>&, const Matrix<double>&,
                   const Matrix<double>&, Update<double>, Repeat, Precision);

}  // namespace mxop::cuda
