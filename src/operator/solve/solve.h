// Linear systems and least squares, for an m x n matrix A whose factors are known.
//
// Both are one symmetric system, which takes right sides B and C to solutions U and X:
//
//   [ s I   A  ] [ U ]   [ B ]        solve         s = 0, t = 0
//   [ A^T  t I ] [ X ] = [ C ]        lstsq, tall   s = 1, t = 0   (and square)
//                                     lstsq, wide   s = 0, t = 1
//
// With C = 0, X is the result. For a tall A, U is then its residual, and the second row is the
// normal equation. For a wide A that row says that X lies in the span of A's rows, and so is the
// shortest.
//
// Any other constant in place of the 1 gives the same X, and leaves all that follows true. For an
// extreme A it is A's own size, or V below would leave the type's range with that size's square.
//
// A change dA moves the solutions as the right sides (-dA X, -dA^T U) would. Since the system is
// symmetric, the gradients (' marks one) come from the same system: let P and V solve it for the
// right sides U' and X'. Then
//
//   B' = P,   C' = V,   A' = -(P X^T + U V^T),
//
// each summed over the axes along which its array was broadcast. In `solve`, U and V are zero.
//
// Second order: with H, J and L the gradients of A', B' and C', X gets -H^T P and U gets -H V. P
// gets J - H X and V gets L - H^T U. Let P2 and V2 solve the system for these two: they are what U'
// and X' get. A gets -(P V2^T + P2 V^T), which is A' again with V2 and P2 in place of X and U.
#pragma once

#include <cmath>

#include "kernel/broadcast.h"
#include "operator/qr/gradient.h"
#include "operator/singular/singular.h"

namespace mxop {

enum class Factors { kLu, kQr };

// The strides of `axes` count matrices: `left` those of the factors, `right` those of the right
// sides, and `target` those of the solutions. An array without data is zero, or not wanted.
template <class T>
struct System {
  Factors factors;
  Index m, n, k;  // B and U are m x k, C and X are n x k.
  // L and U in one matrix, and the order of the rows. Or Q and R, of A's transpose if A is wide.
  Matrix<T> first, second;
  T *b, *c, *u, *x;  // With LU, either B and X or C and U.
  bool adds_to_u, adds_to_x;

  MXOP_SHARED Matrix<T> First(Index item) const {
    return first.Shifted(item * first.rows * first.cols);
  }
  MXOP_SHARED Matrix<T> Second(Index item) const {
    return second.Shifted(item * second.rows * second.cols);
  }
};

template <class Xpu, class T>
struct SolveSystems {
  System<T> system;
  const BatchAxes* axes;
};

// A matrix times, or over, the system's constant.
template <class E>
struct Balanced {
  Matrix<E> matrix, r;
  bool divided;
  MXOP_SHARED Balanced Item(Index i) const { return {matrix.Item(i), r.Item(i), divided}; }
  MXOP_SHARED E operator()(Index i, Index j) const {
    const E constant = IsExtreme<E>{r}() ? Magnitude(r(0, 0)) : E{} + 1;
    return divided ? matrix(i, j) / constant : matrix(i, j) * constant;
  }
};

// Turns B into U and C into X, on any algebra (see kernel/cpu/batch.h). A right side that the
// system lacks is not read. `work` has min(m, n) rows.
MXOP_ON_EITHER_SIDE
template <class Algebra, class T, class E>
MXOP_SHARED void SolveInPlace(const Algebra& algebra, const System<T>& system,
                              const Matrix<E>& first, const Matrix<E>& second,
                              const Matrix<E>& b_to_u, const Matrix<E>& c_to_x,
                              const Matrix<E>& work) {
  if (system.factors == Factors::kLu) {
    const LuFactors<E> lu{first, second};
    return system.b != nullptr ? lu.Solve(algebra, false, b_to_u, c_to_x)
                               : lu.Solve(algebra, true, c_to_x, b_to_u);
  }
  // Call the right sides F and G, with F the longer, and the constant c. With W = Q^T F - c
  // inverse(R^T) G, the solutions are (F - Q W) / c and inverse(R) W.
  const bool wide = system.m < system.n;
  const Matrix<E>&q = first, &r = second;
  const Matrix<E> f = wide ? c_to_x : b_to_u, g = wide ? b_to_u : c_to_x;
  const bool has_f = (wide ? system.c : system.b) != nullptr;
  const bool has_g = (wide ? system.b : system.c) != nullptr;
  const bool extreme = r.rows > 0 && algebra.MayHold(IsExtreme<E>{r});
  if (has_g) algebra.Solve(r.Transposed(), Triangle::Upper().Transposed(), g);
  if (has_g) algebra.Copy(g, work, Update<T>().Negated());
  if (has_g && extreme) algebra.Assign(work, Balanced<E>{work, r, false});
  if (has_f) algebra.Multiply(q.Transposed(), f, work, Update<T>::AddIf(has_g));
  if ((wide ? system.x : system.u) != nullptr) {
    algebra.Multiply(q, work, f, Update<T>::AddIf(has_f).Negated());
    if (extreme) algebra.Assign(f, Balanced<E>{f, r, true});
  }
  if ((wide ? system.u : system.x) != nullptr) {
    algebra.Copy(work, g);
    algebra.Solve(r, Triangle::Upper(), g);
  }
}

// Room for SolveInPlace, with k columns.
template <class E>
struct SystemScratch {
  MXOP_ON_EITHER_SIDE
  template <class AnyArena>
  MXOP_SHARED SystemScratch(AnyArena& arena, Index m, Index n, Index k)
      : b_to_u(arena.template Take<E>(m * k)),
        c_to_x(arena.template Take<E>(n * k)),
        work(arena.template Take<E>((m < n ? m : n) * k)) {}

  E *b_to_u, *c_to_x, *work;
};

// Moves the right sides of systems that share their factors and lie `step` apart into a
// buffer, or their solutions out of it.
template <class Algebra, class T>
struct StackMover {
  const Algebra& algebra;
  bool outwards, add;
  Index part_stride, place_stride;  // Those of the items.

  MXOP_ON_EITHER_SIDE
  MXOP_SHARED void operator()(const Stack<T>& stack) const {
    Matrix<T> part = stack.part, place = stack.place;  // The only ones: the matrices are dense.
    part.item_stride = part_stride, place.item_stride = place_stride;
    algebra.Copy(outwards ? place : part, outwards ? part : place, Update<T>::AddIf(add));
  }
};

// Solves those systems, on an algebra whose elements are scalars. If that takes several items at
// once, their stacks lie `run` apart.
MXOP_ON_EITHER_SIDE
template <class Algebra, class T>
MXOP_SHARED void SolveStack(const Algebra& algebra, const System<T>& system, Offsets at,
                            Index count, Offsets step, const SystemScratch<T>& scratch,
                            Offsets run = {}) {
  const Index m = system.m, n = system.n, k = system.k;
  const auto spaced = [](Matrix<T> matrix, Index matrices) {
    matrix.item_stride = matrices * matrix.rows * matrix.cols;
    return matrix;
  };
  const auto move = [&](T* batch, const Matrix<T>& buffer, bool outwards, bool add = false) {
    const Index item = outwards ? at.target : at.right, size = buffer.rows * k;
    if (batch == nullptr || batch + item * size == buffer.data) return;
    const StackMover<Algebra, T> mover{
        algebra, outwards, add, (outwards ? run.target : run.right) * size, buffer.item_stride};
    mover(SideBySide(RowMajor(batch + item * size, buffer.rows, k),
                     (outwards ? step.target : step.right) * size, count, buffer.data));
  };
  // A single solution is computed where it belongs.
  const auto place = [&](T* solutions, bool adds, T* buffer, Index rows) {
    return count == 1 && solutions != nullptr && !adds
               ? spaced(RowMajor(solutions + at.target * rows * k, rows, k), run.target)
               : spaced(RowMajor(buffer, rows, k * count), 1);
  };
  const Matrix<T> b_to_u = place(system.u, system.adds_to_u, scratch.b_to_u, m);
  const Matrix<T> c_to_x = place(system.x, system.adds_to_x, scratch.c_to_x, n);
  move(system.b, b_to_u, false);
  move(system.c, c_to_x, false);
  SolveInPlace(algebra, system, spaced(system.First(at.left), run.left),
               spaced(system.Second(at.left), run.left), b_to_u, c_to_x,
               spaced(RowMajor(scratch.work, m < n ? m : n, k * count), 1));
  move(system.u, b_to_u, true, system.adds_to_u);
  move(system.x, c_to_x, true, system.adds_to_x);
}

}  // namespace mxop
