#include <strings.h>

#include <cstdlib>

#include "kernel/cuda/gemm.h"
#include "kernel/cuda/rows.h"
#include "kernel/cuda/targets.h"
#include "operator/margin_layer/margin_layer.h"

namespace mxop::cuda {
namespace {

// MXNet's FullyConnected permits TF32, which NVIDIA_TF32_OVERRIDE=0 makes cuBLAS ignore. MXNet's
// own switch for tensor cores is obeyed too.
template <class T>
void Multiply(const Device& device, const Matrix<T>& a, const Matrix<T>& b,
              const Result<gpu, 2, T>& c) {
  const char* const allowed = std::getenv("MXNET_CUDA_ALLOW_TENSOR_CORE");
  const bool exact =
      allowed != nullptr && (strcasecmp(allowed, "0") == 0 || strcasecmp(allowed, "false") == 0);
  if (!c.wanted()) return;
  Gemm(device, a, b, AsMatrix(c.tensor), Update<T>::AddIf(c.adds()), {},
       exact ? Precision::kFloat32 : Precision::kTf32);
}

template <class T>
void Run(const MarginLayerForward<gpu, T>& job, const Device& device) {
  const Matrix<T> data = AsMatrix(job.data), weight = AsMatrix(job.weight);
  const Index classes = weight.rows;
  Multiply(device, data, weight.Transposed(), job.output);
  ForEach<Warp>(device, data.rows, [=] __device__(Warp warp, Index row) {
    if (!job.training || !IsClass(job.label[row], classes)) {
      return warp.rank() == 0 ? job.PutSlopes(row, {}) : void();
    }
    const auto target = static_cast<Index>(job.label[row]);
    const T *x = data.Row(row), *w = weight.Row(target);
    const T dot = Dot(warp, x, w, data.cols);
    const double data_length = job.needs_lengths() ? Length(warp, x, data.cols) : 0;
    const double weight_length = job.needs_lengths() ? Length(warp, w, data.cols) : 0;
    if (warp.rank() != 0) return;
    // Near an angle of 0, the margin's slope would magnify TF32's error without bound.
    if (job.output.request == Request::kWrite) AsMatrix(job.output.tensor)(row, target) = dot;
    job.PutMargin(row, target, dot, data_length, weight_length);
  });
  if (!job.training) return;
  CarveWorkspace(device, [](Arena& arena) { return LabelCheck(arena); })
      .Run(
          device, job.label, data.rows,
          [=] __device__(double label) { return !IsClass(label, classes); },
          [&](double label, Index row) { FailBadLabel(label, row, classes); });
}

template <class T>
void Run(const MarginLayerBackward<gpu, T>& job, const Device& device) {
  const Matrix<T> data = AsMatrix(job.data), weight = AsMatrix(job.weight);
  const Matrix<T> output_grad = AsMatrix(job.output_grad);
  const Targets targets = CarveWorkspace(device, [&](Arena& arena) {
    return Targets(arena, data.rows, job.weight_grad.wanted() ? weight.rows : 0);
  });
  Multiply(device, output_grad, weight, job.data_grad);
  Multiply(device, output_grad.Transposed(), data, job.weight_grad);
  targets.Reset(device);
  ForEach<Warp>(device, data.rows, [=] __device__(Warp warp, Index row) {
    const bool has_margin = job.Slopes(row).any() && IsClass(job.label[row], weight.rows);
    const Index target = has_margin ? static_cast<Index>(job.label[row]) : kIgnored;
    if (warp.rank() == 0) targets.Note(row, target);
    if (!has_margin || !job.data_grad.wanted()) return;
    Spread(warp, 0, data.cols, [&](Index k) { job.CorrectData(row, target, k); });
  });
  if (!job.weight_grad.wanted()) return;
  ForEach<Warp>(device, data.rows, [=] __device__(Warp warp, Index first_row) {
    const Index target = targets[first_row];
    if (target == kIgnored || targets.FirstRow(target) != first_row) return;
    targets.ForEachRowOf(warp, target, [&](Index row) {
      Spread(warp, 0, data.cols, [&](Index k) { job.CorrectWeight(row, target, k); });
    });
  });
}

// One block is enough for a line in the log every so many steps.
template <class T>
void Run(const SumOfSquares<gpu, T>& job, const Device& device) {
  double* sum = CarveWorkspace(device, [](Arena& arena) { return arena.Take<double>(1); });
  ForEach<Block>(device, 1, [=] __device__(Block block, Index) {
    const double total =
        LongDot(block, job.values.dptr_, job.values.dptr_, ElementCount(job.values));
    if (block.rank() == 0) *sum = total;
  });
  *job.sum = Fetch(device, sum);
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(MarginLayerForward)
MXOP_CUDA_KERNEL(MarginLayerBackward)
MXOP_CUDA_KERNEL(SumOfSquares)
