// Packs some of a vector's lanes together.
#pragma once

#include <array>

#include "kernel/cpu/simd.h"

namespace mxop::MXOP_TARGET {

#ifdef MXOP_NATIVE_256
// For each set of 8 lanes, its members at 3 bits each.
inline constexpr auto kSelectedLanes = [] {
  std::array<std::int32_t, 256> table{};
  for (int mask = 0; mask < 256; ++mask) {
    for (int lane = 7; lane >= 0; --lane) {
      if (mask >> lane & 1) table[mask] = table[mask] << 3 | lane;
    }
  }
  return table;
}();
#endif

// Stores the selected lanes side by side, and returns their number. It may write a whole vector.
template <class T, class V, class M>
MXOP_INLINE int StoreSelected(T* target, V value, M selected) {
#if defined(MXOP_NATIVE_512)
  if constexpr (sizeof(V) == 64 && sizeof(T) == 4) {
    const __mmask16 mask = _mm512_movepi32_mask(reinterpret_cast<__m512i>(selected));
    // Into a register: the form that stores is many times slower on Zen 4.
    _mm512_storeu_si512(target,
                        _mm512_maskz_compress_epi32(mask, reinterpret_cast<__m512i>(value)));
    return __builtin_popcount(mask);
  }
#elif defined(MXOP_NATIVE_256)
  if constexpr (sizeof(V) == 32 && sizeof(T) == 4) {
    const int mask = _mm256_movemask_ps(reinterpret_cast<__m256>(selected));
    const Mask<float> from = Splat(kSelectedLanes[mask]) >> LaneIndices<float>() * 3;
    Store(target, Permute(value, from & 7));
    return __builtin_popcount(mask);
  }
#endif
  int count = 0;
  MXOP_UNROLL
  for (std::size_t lane = 0; lane < sizeof(V) / sizeof(T); ++lane) {
    target[count] = value[lane];
    count -= selected[lane];
  }
  return count;
}

}  // namespace mxop::MXOP_TARGET
