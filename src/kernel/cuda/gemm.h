// Matrix multiplication. No other file knows about cuBLAS.
#pragma once

#include "kernel/device.h"
#include "kernel/matrix.h"

namespace mxop::cuda {

// The best that the GPU's tensor cores make of a precision: float16 from Volta on, and the others
// from Ampere on. Float32 if they lack it.
Precision OnTensorCores(const Device& device, Precision precision);

// Updates `c` with a * b. Each of the three may be row-major or column-major. For float, a
// precision of TF32 permits that rounding.
template <class T>
void Gemm(const Device& device, const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c,
          Update<T> update = {}, Repeat repeat = {}, Precision precision = Precision::kFloat32);

// The same for operands that are the bits of a 16-bit type that is OnTensorCores.
void Gemm(const Device& device, const Matrix<std::uint16_t>& a, const Matrix<std::uint16_t>& b,
          const Matrix<float>& c, Update<float> update, Precision precision);

}  // namespace mxop::cuda
