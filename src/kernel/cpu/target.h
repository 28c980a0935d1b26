// Identifies the instruction set that this file is being compiled for.
//
// Every *_cpu.cc and every file in this folder is compiled once for each set. Their code lives in
// `namespace mxop::MXOP_TARGET`, so that the linker never mistakes one copy for another.
#pragma once

#include "kernel/device.h"

#if MXOP_VECTOR_BYTES == 64
#define MXOP_TARGET avx512
#define MXOP_TARGET_ISA Isa::kAvx512
#elif MXOP_VECTOR_BYTES == 32
#define MXOP_TARGET avx2
#define MXOP_TARGET_ISA Isa::kAvx2
#elif MXOP_VECTOR_BYTES == 16
#define MXOP_TARGET baseline
#define MXOP_TARGET_ISA Isa::kBaseline
#else
#error "Compile this file through cmake/Kernels.cmake"
#endif

// Makes MXOP_TARGET::Run(job, device) this instruction set's kernel for Job, in both float types.
#define MXOP_CPU_KERNEL(Job)          \
  MXOP_CPU_KERNEL_OF_TYPE(Job, float) \
  MXOP_CPU_KERNEL_OF_TYPE(Job, double)

#define MXOP_CPU_KERNEL_OF_TYPE(Job, T)                                                       \
  template <>                                                                                 \
  void mxop::RunKernel<mxop::MXOP_TARGET_ISA>(const Job<cpu, T>& job, const Device& device) { \
    MXOP_TARGET::Run(job, device);                                                            \
  }

// For the small functions whose arguments must stay in registers.
#define MXOP_INLINE inline __attribute__((always_inline))
#define MXOP_INLINE_LAMBDA __attribute__((always_inline))
// For loops over an array of vectors that must stay in registers.
#define MXOP_UNROLL _Pragma("GCC unroll 16")
