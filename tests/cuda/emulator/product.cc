// cuBLAS's handles, and its arithmetic: apart from cublas_v2.h, so that it is optimised and not
// instrumented.
#include <deque>

#include <numeric>

#include "cublas_v2.h"

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  using namespace emulator;
  if (const int failure = Note(Event::kHandle)) return static_cast<cublasStatus_t>(failure);
  static auto& contexts = *new std::deque<cublasContext>;  // In use until the last thread ends.
  const DeviceAccess one_at_a_time;
  *handle = &contexts.emplace_back(cublasContext{CurrentDevice(), nullptr});
  return CUBLAS_STATUS_SUCCESS;
}

namespace emulator {

void MultiplyRowsByColumns(const double* rows, const double* columns, long long m, long long n,
                           long long k, double* sums) {
  for (long long j = 0; j < n; ++j) {
    for (long long i = 0; i < m; ++i) {
      // Unlike a plain loop, this may have several additions under way.
      sums[i + j * m] =
          std::transform_reduce(rows + i * k, rows + (i + 1) * k, columns + j * k, 0.0);
    }
  }
}

}  // namespace emulator
