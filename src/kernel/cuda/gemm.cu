#include <cublas_v2.h>

#include <map>

#include "kernel/cuda/gemm.h"
#include "kernel/cuda/launch.h"

namespace mxop::cuda {
namespace {

void CheckBlas(cublasStatus_t status, const char* action) {
  Require(status == CUBLAS_STATUS_SUCCESS, "cuBLAS failed while ", action, ", with status ",
          static_cast<int>(status));
}

// MXNet's own handle may belong to another major version of cuBLAS, and may allow TF32. Ours are
// never destroyed: MXNet's threads end after the driver has begun to shut down.
cublasHandle_t HandleFor(const Device& device) {
  thread_local std::map<int, cublasHandle_t> handles;
  cublasHandle_t& handle = handles[device.ordinal];
  if (handle == nullptr) CheckBlas(cublasCreate(&handle), "starting");
  CheckBlas(cublasSetStream(handle, StreamOf(device)), "selecting the stream");
  return handle;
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
    leading = static_cast<int>(stored.cols == 1 ? stored.rows : stored.col_stride);
  }

  cublasOperation_t operation;
  int leading;
};

auto StridedBatchedGemm(float) { return cublasSgemmStridedBatched; }
auto StridedBatchedGemm(double) { return cublasDgemmStridedBatched; }
auto SingleGemm(float) { return cublasSgemm; }
auto SingleGemm(double) { return cublasDgemm; }

}  // namespace

// Every size is below 2^31, because every array's is.
template <class T>
void Gemm(const Device& device, const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c,
          Update<T> update, Repeat repeat) {
  if (c.rows == 0 || c.cols == 0) return;
  // cuBLAS may put the batch on an axis of the grid that ends at 65,535.
  const Index most = a.cols == 0 ? 1 : kMostBlocks;
  if (repeat.count > most) {
    for (Index i = 0; i < repeat.count; i += most) {
      Gemm(device, a.Shifted(i * repeat.a_stride), b.Shifted(i * repeat.b_stride),
           c.Shifted(i * repeat.c_stride), update,
           {std::min(most, repeat.count - i), repeat.a_stride, repeat.b_stride, repeat.c_stride});
    }
    return;
  }
  if (a.cols == 0) return update.add ? void() : Fill(device, c, T{0});
  if (!IsColumnMajor(c)) {
    return Gemm(device, b.Transposed(), a.Transposed(), c.Transposed(), update,
                repeat.Transposed());
  }
  const Layout left(a), right(b), target(c);
  const int m = c.rows, n = c.cols, k = a.cols;
  const T alpha = update.factor, beta = update.add ? 1 : 0;
  const cublasHandle_t handle = HandleFor(device);
  CheckBlas(
      repeat.count == 1
          ? SingleGemm(T{})(handle, left.operation, right.operation, m, n, k, &alpha, a.data,
                            left.leading, b.data, right.leading, &beta, c.data, target.leading)
          : StridedBatchedGemm(T{})(handle, left.operation, right.operation, m, n, k, &alpha,
                                    a.data, left.leading, repeat.a_stride, b.data, right.leading,
                                    repeat.b_stride, &beta, c.data, target.leading, repeat.c_stride,
                                    static_cast<int>(repeat.count)),
      "multiplying");
}

bool HasBfloat16Cores(const Device& device) {
  int major = 0;
  Check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device.ordinal),
        "asking for the GPU's generation");
  return major >= 8;
}

void GemmOnTensorCores(const Device& device, const Matrix<std::uint16_t>& a,
                       const Matrix<std::uint16_t>& b, const Matrix<float>& c,
                       Update<float> update) {
  if (c.rows == 0 || c.cols == 0) return;
  if (a.cols == 0) return update.add ? void() : Fill(device, c, 0.0f);
  if (!IsColumnMajor(c)) {
    return GemmOnTensorCores(device, b.Transposed(), a.Transposed(), c.Transposed(), update);
  }
  const Layout left(a), right(b), target(c);
  const int m = c.rows, n = c.cols, k = a.cols;
  const float alpha = update.factor, beta = update.add ? 1 : 0;
  CheckBlas(
      cublasGemmEx(HandleFor(device), left.operation, right.operation, m, n, k, &alpha, a.data,
                   CUDA_R_16BF, left.leading, b.data, CUDA_R_16BF, right.leading, &beta, c.data,
                   CUDA_R_32F, target.leading, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
      "multiplying");
}

template void Gemm(const Device&, const Matrix<float>&, const Matrix<float>&, const Matrix<float>&,
                   Update<float>, Repeat);
template void Gemm(const Device&, const Matrix<double>&, const Matrix<double>&,
                   const Matrix<double>&, Update<double>, Repeat);

}  // namespace mxop::cuda
