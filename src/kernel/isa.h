// The instruction sets that CPU kernels are compiled for.
#pragma once

namespace mxop {

// The first three double as namespace selectors: see kernel/cpu/target.h. The last two run the
// AVX-512 kernels, and let them use the instructions for bytes, and those for bfloat16 too.
enum class Isa { kBaseline, kAvx2, kAvx512, kAvx512Vnni, kAvx512Bf16 };

const char* Name(Isa isa);

// The widest set that this CPU runs, capped by the environment variable MXOP_MAX_ISA.
Isa ChosenIsa();

}  // namespace mxop
