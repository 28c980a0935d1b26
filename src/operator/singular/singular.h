// The one test for "singular to working precision", which inv, solve, lstsq and QR's gradient
// share.
//
// A square matrix A passes if its smallest singular value is above rcond in suitable units: its
// columns are multiplied by numbers x, and then its rows are divided by their lengths w. Rounding
// moves that value by about an epsilon, whatever the units and however many rows a QR has summed
// over. A pivot does not tell: singular matrices leave pivots of thousands of epsilons.
//
// The value is 1 / |M|, with M = diag(1 / x) inverse(A) diag(w). With the factors at hand, one step
// of the power iteration estimates |M| from two solutions. The closer A is to singular, the more
// one direction dominates, and the better the estimate is.
//
// QR's errors are small beside each column's length. So there A is R's transpose, and x is 1.
//
// An elimination does not depend on the columns' units, so any x will do. It starts at the
// reciprocals of their sizes. Where A has zeros that can be far from the best, which has the
// proportions of a typical solution. So each failed attempt takes its solution for the next x.
//
// An elimination's errors may also exceed the rows' epsilon: they grow with the size, and they land
// where A has zeros. The factors of a singular matrix can then pass. So they must also refine a
// solution, which they cannot do for a singular A: e - inverse(factors) A e keeps its null vector.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "kernel/matrix.h"

namespace mxop {

// The defaults. In exactly singular matrices, an elimination leaves a singular value of about one
// epsilon. QR leaves a few in random columns, and up to 23 were seen in constant ones such as an
// intercept: the roundings of a run of equal terms all go one way.
template <class T>
inline constexpr T kRcondOfLu = 4 * std::numeric_limits<T>::epsilon();
template <class T>
inline constexpr T kRcondOfQr = 32 * std::numeric_limits<T>::epsilon();

// The three forms of factors. Each Solve(algebra, transposed, z, y) sets y to inverse(A) z, or to
// inverse(A^T) z, and may change z.

// P A = L U, as inv.h describes it.
template <class E>
struct LuFactors {
  static constexpr bool kEliminated = true;
  Matrix<E> lu, order;

  MXOP_ON_EITHER_SIDE
  template <class Algebra>
  MXOP_SHARED void Solve(const Algebra& algebra, bool transposed, const Matrix<E>& z,
                         const Matrix<E>& y) const {
    if (transposed) {
      algebra.Solve(lu.Transposed(), Triangle::Upper().Transposed(), z);
      algebra.Solve(lu.Transposed(), Triangle::UnitLower().Transposed(), z);
      algebra.PermuteRows(order, true, z, y);
    } else {
      algebra.PermuteRows(order, false, z, y);
      algebra.Solve(lu, Triangle::UnitLower(), y);
      algebra.Solve(lu, Triangle::Upper(), y);
    }
  }
};

// The inverse of P A.
template <class E>
struct InverseFactors {
  static constexpr bool kEliminated = true;
  Matrix<E> inverse, order;

  template <class Algebra>
  MXOP_IN_KERNEL void Solve(const Algebra& algebra, bool transposed, const Matrix<E>& z,
                            const Matrix<E>& y) const {
    if (transposed) {
      algebra.Multiply(inverse.Transposed(), z, y);
      algebra.PermuteRows(order, true, y, z);
    } else {
      algebra.PermuteRows(order, false, z, y);
      algebra.Multiply(inverse, y, z);
    }
    algebra.Copy(z, y);
  }
};

// A is the transpose of this square R.
template <class E>
struct TriangularFactor {
  static constexpr bool kEliminated = false;
  Matrix<E> r;

  template <class Algebra>
  MXOP_IN_KERNEL void Solve(const Algebra& algebra, bool transposed, const Matrix<E>& z,
                            const Matrix<E>& y) const {
    algebra.Copy(z, y);
    algebra.Solve(transposed ? r : r.Transposed(),
                  transposed ? Triangle::Upper() : Triangle::Upper().Transposed(), y);
  }
};

// A bool, or a mask of lanes.
template <class E>
using FlagOf = decltype(E{} < E{});

// Neither holds for a matrix that is not finite.
template <class E>
struct Verdict {
  FlagOf<E> regular, singular;
};

// On any algebra that runs inside a kernel (see kernel/cpu/batch.h), for n x n matrices.
template <class T, class E>
class SingularityTest {
 public:
  MXOP_ON_EITHER_SIDE
  template <class AnyArena>
  MXOP_SHARED SingularityTest(AnyArena& arena, Index n, T rcond)
      : n_(n), rcond_(rcond), memory_(arena.template Take<E>(Size(n))) {}

  // The elements that it takes from the arena.
  MXOP_SHARED static Index Size(Index n) { return kVectors * n + 1; }

  // rcond must be above 0.
  template <class Algebra, class Factors>
  MXOP_IN_KERNEL Verdict<E> operator()(const Algebra& algebra, const Matrix<E>& a,
                                       const Factors& factors) const {
    Flag regular = IsFarFromSingular(algebra, a, factors), open = !regular, finite{};
    if (!algebra.MayHold([&] { return open; })) return {regular, Flag{}};

    const Matrix<E> units = Vector(0), lengths = Vector(1), solution = Vector(2);
    const Matrix<E> z = Vector(3), y = Vector(4);
    ChooseFirstUnits(algebra, a, Factors::kEliminated);
    for (int attempt = 0; attempt < (Factors::kEliminated ? kAttempts : 1); ++attempt) {
      algebra.Assign(lengths, [&](Index i, Index) {
        return Length([&](Index j) { return a(i, j) * units(j, 0); });
      });
      if (attempt == 0) {
        finite =
            Once(algebra, [&] { return Length([&](Index i) { return 0 * lengths(i, 0); }); }) == 0;
      }
      algebra.Assign(z, [&](Index i, Index) { return lengths(i, 0) * Probe(i, attempt); });
      factors.Solve(algebra, false, z, y);
      algebra.Assign(solution, [&](Index j, Index) { return y(j, 0) / units(j, 0); });
      const E size = Once(algebra, [&] { return Length([&](Index j) { return solution(j, 0); }); });
      if (Factors::kEliminated) {
        const Flag refines = Refines(algebra, a, factors, size);
        open = open && refines;
      }
      algebra.Assign(z, [&](Index j, Index) { return solution(j, 0) / size / units(j, 0); });
      factors.Solve(algebra, true, z, y);
      const E norm =
          Once(algebra, [&] { return Length([&](Index i) { return y(i, 0) * lengths(i, 0); }); });

      regular = regular || (open && norm * rcond_ < 1);
      open = open && !regular;
      if (!algebra.MayHold([&] { return open; })) break;
      algebra.Assign(units, [&](Index j, Index) {
        return units(j, 0) * Larger(Magnitude(solution(j, 0)), E{} + 1);
      });
    }
    return {regular, finite && !regular};
  }

 private:
  using Flag = FlagOf<E>;
  static constexpr T kEpsilon = std::numeric_limits<T>::epsilon();
  static constexpr int kVectors = 6;
  // Enough for sparse matrices in units from 2^-25 to 2^25. Only a singular one should need all.
  static constexpr int kAttempts = 4;

  // Most matrices end here, at the price of one solution with two columns. The first is M times a
  // vector of random signs, for x = 1: the products of A's rows with a random vector stand in for
  // their lengths. After an elimination the second solves a system whose solution is known. Chance
  // can make either small for a singular matrix, so both must be far smaller than a verdict needs.
  template <class Algebra, class Factors>
  MXOP_IN_KERNEL Flag IsFarFromSingular(const Algebra& algebra, const Matrix<E>& a,
                                        const Factors& factors) const {
    const T margin = std::sqrt(kEpsilon);
    const Matrix<E> given = Vector(0, 2), z = Vector(2, 2), y = Vector(4, 2);
    const auto is_known = [](Index col) { return Factors::kEliminated && col == 1; };
    algebra.Assign(given, [](Index j, Index col) { return E{} + Probe(j, col); });
    algebra.Multiply(a, given, z);
    algebra.Assign(z, [&](Index i, Index col) {
      return is_known(col) ? z(i, col) : z(i, col) * Probe(i, 2 + col);
    });
    factors.Solve(algebra, false, z, y);
    return Once(algebra, [&] {
             E misses{};
             for (Index j = 0; j < n_; ++j) {
               for (Index col = 0; col < 2; ++col) {
                 const E size = is_known(col) ? y(j, col) - given(j, col) : 4 * rcond_ * y(j, col);
                 misses = Magnitude(size) < margin ? misses : E{} + 1;
               }
             }
             return misses;
           }) == 0;
  }

  template <class Algebra>
  MXOP_IN_KERNEL void ChooseFirstUnits(const Algebra& algebra, const Matrix<E>& a,
                                       bool by_columns) const {
    if (!by_columns) return algebra.Assign(Vector(0), [](Index, Index) { return E{} + 1; });
    const Matrix<E> given = Vector(2, 2), sizes = Vector(4, 2);
    algebra.Assign(given, [](Index i, Index col) { return E{} + Probe(i, col); });
    algebra.Multiply(a.Transposed(), given, sizes);
    algebra.Assign(Vector(0), [&](Index j, Index) {
      return 1 / Larger(Magnitude(sizes(j, 0)), Magnitude(sizes(j, 1)));
    });
  }

  // Whether the second of two steps shrinks the attempt's solution, taken for an error, by as much
  // as rcond promises.
  template <class Algebra, class Factors>
  MXOP_IN_KERNEL Flag Refines(const Algebra& algebra, const Matrix<E>& a, const Factors& factors,
                              E start) const {
    const Matrix<E> units = Vector(0), solution = Vector(2), z = Vector(3), y = Vector(4);
    const Matrix<E> error = Vector(5);
    algebra.Assign(error, [&](Index j, Index) { return units(j, 0) * solution(j, 0); });
    E sizes[2];
    for (E& size : sizes) {
      algebra.Multiply(a, error, z);
      factors.Solve(algebra, false, z, y);
      algebra.Copy(y, error, Update<T>::Subtract());
      size =
          Once(algebra, [&] { return Length([&](Index j) { return error(j, 0) / units(j, 0); }); });
    }
    // In bad units, what is left of a small error is noise, which may grow.
    return sizes[1] <= Larger(sizes[0], start / 64) *
                           (kEpsilon / (rcond_ < kRcondOfLu<T> ? rcond_ : kRcondOfLu<T>));
  }

  // Of n elements, without squaring any out of range. NaN if one is not finite.
  template <class Element>
  MXOP_IN_KERNEL E Length(const Element& element) const {
    E largest{}, squares{};
    for (Index i = 0; i < n_; ++i) largest = Larger(Magnitude(element(i)), largest);
    largest = largest == 0 ? E{} + 1 : largest;
    for (Index i = 0; i < n_; ++i) {
      const E share = element(i) / largest;
      squares += share * share;
    }
    if constexpr (std::is_floating_point_v<E>) {
      squares = std::sqrt(squares);
    } else {
      for (unsigned lane = 0; lane < sizeof(E) / sizeof(T); ++lane) {
        squares[lane] = std::sqrt(squares[lane]);
      }
    }
    return largest * squares;
  }

  // Has one member of a team compute a number for all. Another step must follow before the next.
  template <class Algebra, class Compute>
  MXOP_IN_KERNEL E Once(const Algebra& algebra, const Compute& compute) const {
    E* const result = memory_ + kVectors * n_;
    algebra.Assign(RowMajor(result, 1, 1), [&](Index, Index) { return compute(); });
    return *result;
  }

  // Element i of a fixed vector of random signs, with sizes from 1/2 to 1 that no small integers
  // relate. The multipliers are those of the golden ratio and of MurmurHash3.
  MXOP_IN_KERNEL static T Probe(Index i, Index vector) {
    auto bits = static_cast<std::uint32_t>(8 * i + vector + 1) * 0x9e3779b9u;
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    const T fraction = static_cast<T>(static_cast<std::int32_t>(bits)) * T{0x1p-32};
    return fraction + std::copysign(T{0.5}, fraction);
  }

  MXOP_IN_KERNEL static E Larger(E a, E b) { return a > b ? a : b; }

  MXOP_IN_KERNEL Matrix<E> Vector(int place, Index cols = 1) const {
    return RowMajor(memory_ + place * n_, n_, cols);
  }

  Index n_;
  T rcond_;
  E* memory_;
};

}  // namespace mxop
