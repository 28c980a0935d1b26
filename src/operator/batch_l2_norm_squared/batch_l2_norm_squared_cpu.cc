#include <numeric>
#include <vector>

#include "kernel/cpu/rows.h"
#include "kernel/cpu/threads.h"
#include "operator/batch_l2_norm_squared/batch_l2_norm_squared.h"

namespace mxop::MXOP_TARGET {
namespace {

// Calls body(row, cols, thread) for pieces that cover the matrix. Threads take whole rows unless
// there are too few of them to share out evenly.
class RowPieces {
 public:
  template <class T>
  RowPieces(const Matrix<T>& x, const Device& device)
      : rows_(x.rows),
        cols_(x.cols),
        threads_(ThreadsFor(device.threads, 0.5 * rows_ * cols_, rows_ * cols_)) {}

  int threads() const { return threads_; }
  bool splits_rows() const { return threads_ > 1 && rows_ < 4 * threads_; }

  template <class Body>
  void ForEach(const Body& body) const {
    constexpr Index kWholeCacheLines = 16;
    Parallel(threads_, [&](int thread) {
      const Range rows = splits_rows() ? Range{0, rows_} : Share(rows_, thread, threads_);
      const Range cols =
          splits_rows() ? Share(cols_, thread, threads_, kWholeCacheLines) : Range{0, cols_};
      for (Index row = rows.begin; row < rows.end; ++row) body(row, cols, thread);
      FinishStreaming();
    });
  }

 private:
  Index rows_, cols_;
  int threads_;
};

// Most rows of the centres' gradient are tiny, and many CPUs take a hundred cycles for each
// denormal square. Adding the least normal number in the same instruction avoids those. A row in
// whose sum that would show is summed again, scaled up.
template <class T>
double SumOfSquares(const T* values, Index size) {
  using Limits = std::numeric_limits<T>;
  const double sum = LongSumOver<T>(size, [=](Index i, Index n) {
    const Vec<T> element = Load(values + i, n);
    return element * element + Limits::min();
  });
  if (!(sum < (size + kLanes<T>)*(4 * Limits::min() / Limits::epsilon()))) return sum;
  const T factor = sizeof(T) == 4 ? 0x1p75 : 0x1p600;
  const double scaled = LongSumOver<T>(size, [=](Index i, Index n) {
    const Vec<T> element = factor * Load(values + i, n);
    return element * element;
  });
  return scaled / factor / factor;
}

template <class T>
void Run(const SquaredNormForward<cpu, T>& job, const Device& device) {
  const Matrix<T> x = AsMatrix(job.x);
  const RowPieces pieces(x, device);
  const Index split_rows = pieces.splits_rows() ? x.rows : 0;
  std::vector<double> memory(split_rows * pieces.threads());
  const Matrix<double> parts = RowMajor(memory.data(), split_rows, pieces.threads());
  pieces.ForEach([&](Index row, Range cols, int thread) {
    const T* values = x.Row(row) + cols.begin;
    const double sum = SumOfSquares(values, cols.size());
    split_rows > 0 ? void(parts(row, thread) = sum) : job.y.Put(row, sum);
  });
  for (Index row = 0; row < split_rows; ++row) {
    job.y.Put(row, std::accumulate(parts.Row(row), parts.Row(row + 1), 0.0));
  }
}

// target = factor * source, with the whole cache lines of the target written past the caches.
template <class T>
MXOP_INLINE void StreamScaled(T* target, const T* source, T factor, Index size) {
  constexpr Index kLine = 64 / sizeof(T);
  const Index head =
      std::min<Index>(size, -(reinterpret_cast<std::uintptr_t>(target) / sizeof(T)) % kLine);
  const Index tail = head + (size - head) / kLine * kLine;
  PutScaled(target, source, factor, head);
  for (Index i = head; i < tail; i += kLanes<T>) Stream(target + i, factor * Load(source + i));
  PutScaled(target + tail, source + tail, factor, size - tail);
}

template <class T>
void Run(const SquaredNormBackward<cpu, T>& job, const Device& device) {
  if (!job.x_grad.wanted()) return;
  const Matrix<T> x = AsMatrix(job.x), x_grad = AsMatrix(job.x_grad.tensor);
  const bool add = job.x_grad.adds();
  // Rows that are short and share cache lines with their neighbours have little to stream.
  const bool has_whole_lines = x.cols % 16 == 0 || x.cols >= 256;
  const bool stream =
      !add && has_whole_lines && x.rows * x.cols * Index{sizeof(T)} >= kStreamedBytes;
  RowPieces(x, device).ForEach([&](Index row, Range cols, int) {
    T* target = x_grad.Row(row) + cols.begin;
    const T *source = x.Row(row) + cols.begin, factor = 2 * job.y_grad[row];
    stream ? StreamScaled(target, source, factor, cols.size())
           : PutScaled(target, source, factor, cols.size(), add);
  });
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(SquaredNormForward)
MXOP_CPU_KERNEL(SquaredNormBackward)
