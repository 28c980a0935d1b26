#include "kernel/isa.h"

#ifndef MXOP_BASELINE_ONLY
#include <cpuid.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <string>

#include "kernel/error.h"

namespace mxop {
namespace {

#ifndef MXOP_BASELINE_ONLY
enum Register { kEax, kEbx, kEcx, kEdx };

// For the features that __builtin_cpu_supports does not know in every compiler.
bool HasFeature(unsigned leaf, unsigned subleaf, Register name, unsigned bit) {
  unsigned words[4] = {};
  __get_cpuid_count(leaf, subleaf, &words[kEax], &words[kEbx], &words[kEcx], &words[kEdx]);
  return (words[name] & bit) != 0;
}
#endif

// The features are those that cmake/Kernels.cmake enables for each set.
Isa WidestSupported() {
#ifndef MXOP_BASELINE_ONLY
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kBaseline;
  if (!HasFeature(1, 0, kEcx, bit_F16C)) return Isa::kBaseline;
#ifdef MXOP_EMULATE_AVX512
  return Isa::kAvx512Bf16;
#else
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  if (!avx512) return Isa::kAvx2;
  if (!HasFeature(7, 0, kEcx, bit_AVX512VNNI)) return Isa::kAvx512;
#ifdef MXOP_COMPILER_HAS_BF16
  if (HasFeature(7, 1, kEax, bit_AVX512BF16)) return Isa::kAvx512Bf16;
#endif
  return Isa::kAvx512Vnni;
#endif
#else
  return Isa::kBaseline;
#endif
}

Isa Cap() {
  const char* setting = std::getenv("MXOP_MAX_ISA");
  if (setting == nullptr || *setting == '\0') return Isa::kAvx512Bf16;
  for (const Isa isa :
       {Isa::kBaseline, Isa::kAvx2, Isa::kAvx512, Isa::kAvx512Vnni, Isa::kAvx512Bf16}) {
    if (std::string(setting) == Name(isa)) return isa;
  }
  Fail("MXOP_MAX_ISA must be baseline, avx2, avx512, avx512vnni or avx512bf16, got '", setting,
       "'");
}

}  // namespace

const char* Name(Isa isa) {
  constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "avx512vnni", "avx512bf16"};
  return kNames[static_cast<int>(isa)];
}

Isa ChosenIsa() {
  static const Isa isa = std::min(WidestSupported(), Cap());
  return isa;
}

}  // namespace mxop
