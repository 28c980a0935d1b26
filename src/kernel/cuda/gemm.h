// Matrix multiplication. No other file knows about cuBLAS.
#pragma once

#include "kernel/device.h"
#include "kernel/matrix.h"

namespace mxop::cuda {

// Updates `c` with a * b. Each of the three may be row-major or column-major.
template <class T>
void Gemm(const Device& device, const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c,
          Update<T> update = {}, Repeat repeat = {});

// Whether the GPU is of the Ampere generation or later.
bool HasBfloat16Cores(const Device& device);

// Gemm for operands that are the bits of bfloat16 values, on a GPU that HasBfloat16Cores.
void GemmOnTensorCores(const Device& device, const Matrix<std::uint16_t>& a,
                       const Matrix<std::uint16_t>& b, const Matrix<float>& c,
                       Update<float> update);

}  // namespace mxop::cuda
