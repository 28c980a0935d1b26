// The sizes at which the linear algebra changes its algorithm.
//
// A "side" is that of a square matrix with as many elements. The sides for lanes are where the two
// algorithms meet with AVX2, and the CPU's other values were chosen on the benchmark's random
// shapes. The GPU's are estimates from the hardware's limits. Cache blocks and tiles belong to one
// algorithm each, and stand beside it.
#pragma once

#include "kernel/types.h"

namespace mxop {

struct PerType {
  Index float32, float64;

  template <class T>
  constexpr Index For() const {
    return sizeof(T) == 4 ? float32 : float64;
  }
};

// On the CPU, matrices up to these sides go one to a SIMD lane, and larger ones in blocks.
inline constexpr PerType kQrInLanes{44, 44};
inline constexpr PerType kQrGradientInLanes{32, 24};
inline constexpr PerType kLuInLanes{40, 28};
inline constexpr PerType kInverseGradientInLanes{15, 11};
inline constexpr PerType kSolveInLanes{40, 24};

// The CPU's GEMM tries its kernels in this order. It keeps the right operand in short vectors up to
// this many rows and columns, and in whole ones up to this many rows.
inline constexpr Index kLargestTiny = 4, kDeepestInRegisters = 8;
// It goes row by row up to this depth.
inline constexpr Index kDeepestShallow = 2;
// A result of up to this many rows is thin, like one that is narrower than a vector. It is made of
// dot products from a depth of this many vectors on.
inline constexpr Index kMostThinRows = 6, kShallowestDot = 2;
// It uses no blocks if the right operand's sizes are at most this many vectors.
inline constexpr Index kLargestSmallInVectors = 2;
// One call repeats small products until they have this many elements.
inline constexpr Index kElementsInRepeat = 4096;
// Threads share out the sum, and not the result, if that has at most this many elements.
inline constexpr Index kLargestSharedSum = 128 * 128;

// Matrices that meet one shared operand are copied side by side into one product, if they have
// fewer columns than this, and there are at least this many.
inline constexpr Index kNarrowestUnstacked = 48, kShortestStack = 8;
// A product for each would cost as much more as copying this many elements.
inline constexpr Index kCopiesInACall = 128;

// QR factorises panels of 16 columns up to this many in all, and of 32 beyond.
inline constexpr Index kMostColumnsInNarrowPanels = 192;
// It takes a tree over blocks of rows from this many rows for each column on.
inline constexpr Index kTreeAspect = 16;
// LU and triangular solves halve a matrix until it is this small.
inline constexpr Index kLargestUnhalved = 16;

// On a GPU, matrices above this side go through blocked algorithms, and not to a team each. Up to
// it, a square float32 QR fits into the shared memory of a V100.
inline constexpr Index kLargestInTeams = 96;
// Of those, a batch of b goes to cuSOLVER, one by one, if each has b^2 times this many rows. The
// blocked algorithms give each matrix one thread block for its panels, so they take hardly longer
// for a batch than for one. On an H200 the two routes meet there for a QR of 4,096 rows. For an
// inverse of 1,024 rows, cuSOLVER would still be faster for a few more matrices.
inline constexpr Index kShortestForSolver = 256;
// Products above this side go to cuBLAS, if a call has this many multiply-adds.
inline constexpr Index kLargestWithoutBlas = 8, kWorthABlasCall = 1 << 17;
// The same for the two products of an inverse's gradient.
inline constexpr Index kLargestInverseGradientInTeams = 16;

}  // namespace mxop
