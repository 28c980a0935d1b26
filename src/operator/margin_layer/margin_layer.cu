#include "kernel/cuda/gemm.h"
#include "kernel/cuda/rows.h"
#include "kernel/cuda/targets.h"
#include "operator/margin_layer/margin_layer.h"

namespace mxop::cuda {
namespace {

Targets TakeTargets(const Device& device, Index batch, Index classes) {
  return CarveWorkspace(device, [&](Arena& arena) { return Targets(arena, batch, classes); });
}

void RequireValid(const Device& device, const Targets& targets, const Labels& labels,
                  Index classes) {
  targets.RequireValid(device, labels,
                       [&](double label, Index row) { FailBadLabel(label, row, classes); });
}

template <class T>
void Run(const MarginLayerForward<gpu, T>& job, const Device& device) {
  const Matrix<T> data = AsMatrix(job.data), weight = AsMatrix(job.weight);
  if (job.output.wanted()) {
    Gemm(device, data, weight.Transposed(), AsMatrix(job.output.tensor),
         Update<T>::AddIf(job.output.adds()));
  }
  if (!job.training) {
    ForEach<Thread>(device, data.rows,
                    [=] __device__(Thread, Index row) { job.PutSlopes(row, {}); });
    return;
  }
  const Targets targets = TakeTargets(device, data.rows, weight.rows);
  targets.Read(device, job.label, [] __device__(Index, double) { return false; });
  ForEach<Warp>(device, data.rows, [=] __device__(Warp warp, Index row) {
    if (targets[row] == kIgnored) return;
    const T *x = data.Row(row), *w = weight.Row(targets[row]);
    const T dot = Dot(warp, x, w, data.cols);
    const double data_length = job.needs_lengths() ? Length(warp, x, data.cols) : 0;
    const double weight_length = job.needs_lengths() ? Length(warp, w, data.cols) : 0;
    if (warp.rank() == 0) job.PutMargin(row, targets[row], dot, data_length, weight_length);
  });
  RequireValid(device, targets, job.label, weight.rows);
}

template <class T>
void Run(const MarginLayerBackward<gpu, T>& job, const Device& device) {
  const Matrix<T> data = AsMatrix(job.data), weight = AsMatrix(job.weight);
  const Matrix<T> output_grad = AsMatrix(job.output_grad);
  const Matrix<T> data_grad = AsMatrix(job.data_grad.tensor);
  const Matrix<T> weight_grad = AsMatrix(job.weight_grad.tensor);
  const Targets targets = TakeTargets(device, data.rows, weight.rows);
  targets.Read(device, job.label,
               [=] __device__(Index row, double) { return !job.Slopes(row).any(); });
  RequireValid(device, targets, job.label, weight.rows);

  if (job.data_grad.wanted()) {
    Gemm(device, output_grad, weight, data_grad, Update<T>::AddIf(job.data_grad.adds()));
    ForEach<Warp>(device, data.rows, [=] __device__(Warp warp, Index row) {
      if (targets[row] == kIgnored) return;
      Spread(warp, 0, data.cols, [&](Index k) { job.CorrectData(row, targets[row], k); });
    });
  }
  if (job.weight_grad.wanted()) {
    Gemm(device, output_grad.Transposed(), data, weight_grad,
         Update<T>::AddIf(job.weight_grad.adds()));
    targets.GroupByClass(device);
    targets.ForEachRowByClass(device, [=] __device__(Warp warp, Index row) {
      Spread(warp, 0, data.cols, [&](Index k) { job.CorrectWeight(row, targets[row], k); });
    });
  }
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
