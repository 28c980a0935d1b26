// What LAPACK's geqrf, orgqr and getrf compute, unblocked. Matrices are column-major.
#pragma once

#include <algorithm>
#include <cmath>

namespace emulator::lapack {

// Applies I - tau v v^T, where v starts with an implied 1, to x.
template <class T>
void Reflect(const T* v, T tau, long length, T* x) {
  double dot = x[0];
  for (long i = 1; i < length; ++i) dot += double{v[i]} * x[i];
  const T amount = tau * static_cast<T>(dot);
  x[0] -= amount;
  for (long i = 1; i < length; ++i) x[i] -= amount * v[i];
}

template <class T>
void Geqrf(long m, long n, T* a, long lda, T* tau) {
  for (long j = 0; j < std::min(m, n); ++j) {
    T* const v = a + j * lda + j;
    long double squares = 0;  // Its range holds any double's square.
    for (long i = 1; i < m - j; ++i) squares += 1.0L * v[i] * v[i];
    tau[j] = 0;
    if (squares == 0) continue;
    const long double head = v[0], beta = -std::copysign(std::sqrt(head * head + squares), head);
    for (long i = 1; i < m - j; ++i) v[i] /= head - beta;
    tau[j] = (beta - head) / beta, v[0] = beta;
    for (long col = j + 1; col < n; ++col) Reflect(v, tau[j], m - j, a + col * lda + j);
  }
}

template <class T>
void Orgqr(long m, long n, long k, T* a, long lda, const T* tau) {
  for (long j = n - 1; j >= 0; --j) {
    T* const v = a + j * lda + j;
    for (long col = j + 1; j < k && col < n; ++col) Reflect(v, tau[j], m - j, a + col * lda + j);
    std::fill(v - j, v, 0);
    v[0] = j < k ? 1 - tau[j] : 1;
    for (long i = 1; i < m - j; ++i) v[i] = j < k ? -tau[j] * v[i] : 0;
  }
}

// Returns the number of the first zero pivot, from 1, or else 0.
template <class T>
int Getrf(long m, long n, T* a, long lda, int* swaps) {
  int zero_pivot = 0;
  for (long k = 0; k < std::min(m, n); ++k) {
    T* const column = a + k * lda;
    const auto smaller = [](T x, T y) { return std::fabs(x) < std::fabs(y); };
    const long row = std::max_element(column + k, column + m, smaller) - column;
    swaps[k] = row + 1;
    for (long j = 0; j < n; ++j) std::swap(a[j * lda + k], a[j * lda + row]);
    if (column[k] == 0) {
      if (zero_pivot == 0) zero_pivot = k + 1;
      continue;
    }
    // By the reciprocal, as in LAPACK. So equal rows need not cancel exactly.
    for (long i = k + 1; i < m; ++i) column[i] *= 1 / column[k];
    for (long j = k + 1; j < n; ++j) {
      for (long i = k + 1; i < m; ++i) a[j * lda + i] -= column[i] * a[j * lda + k];
    }
  }
  return zero_pivot;
}

}  // namespace emulator::lapack
