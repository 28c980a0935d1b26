#include "operator/margin_layer/margin_layer.h"
#include "operator/margin_layer/products_cpu.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class T>
std::vector<GemmScratch<T>> ScratchFor(const Device& device, const Matrix<T>& data,
                                       const Matrix<T>& weight) {
  const Index largest = std::max({data.rows, data.cols, weight.rows});
  return CarveWorkspace(
      device, [&](Arena& arena) { return TakeGemmScratch<T>(arena, device.threads, largest); });
}

Index ClassOf(const Labels& labels, Index row, Index classes) {
  if (!IsClass(labels[row], classes)) FailBadLabel(labels[row], row, classes);
  return static_cast<Index>(labels[row]);
}

template <class T>
void Run(const MarginLayerForward<cpu, T>& job, const Device& device) {
  const Matrix<T> data = AsMatrix(job.data), weight = AsMatrix(job.weight);
  const Matrix<T> output = AsMatrix(job.output.tensor);
  // First, so that a backward pass fails too if it runs after the error of a bad label is caught.
  for (Index row = 0; row < data.rows; ++row) job.PutSlopes(row, {});
  for (Index row = 0; job.training && row < data.rows; ++row) ClassOf(job.label, row, weight.rows);

  if (job.output.wanted() && LayerInBlocks<T>::Suits(data, weight)) {
    LayerInBlocks<T>(data, weight, device).Forward(job.output);
  } else if (job.output.wanted()) {
    ParallelGemm(data, weight.Transposed(), output, Update<T>::AddIf(job.output.adds()),
                 ScratchFor(device, data, weight));
  }
  for (Index row = 0; job.training && row < data.rows; ++row) {
    const Index target = ClassOf(job.label, row, weight.rows);
    const auto length = [&](const T* values) {
      return job.needs_lengths() ? Length(values, data.cols) : 0;
    };
    const T *x = data.Row(row), *w = weight.Row(target);
    job.PutMargin(row, target, Dot(x, w, data.cols), length(x), length(w));
  }
}

template <class T>
void Run(const MarginLayerBackward<cpu, T>& job, const Device& device) {
  const Matrix<T> data = AsMatrix(job.data), weight = AsMatrix(job.weight);
  const Matrix<T> output_grad = AsMatrix(job.output_grad);
  const Matrix<T> data_grad = AsMatrix(job.data_grad.tensor);
  const Matrix<T> weight_grad = AsMatrix(job.weight_grad.tensor);
  for (Index row = 0; row < data.rows; ++row) ClassOf(job.label, row, weight.rows);

  if (LayerInBlocks<T>::Suits(data, weight)) {
    LayerInBlocks<T>(data, weight, device).Backward(output_grad, job.data_grad, job.weight_grad);
  } else {
    const auto scratch = ScratchFor(device, data, weight);
    if (job.data_grad.wanted()) {
      ParallelGemm(output_grad, weight, data_grad, Update<T>::AddIf(job.data_grad.adds()), scratch);
    }
    if (job.weight_grad.wanted()) {
      ParallelGemm(output_grad.Transposed(), data, weight_grad,
                   Update<T>::AddIf(job.weight_grad.adds()), scratch);
    }
  }
  for (Index row = 0; row < data.rows; ++row) {
    if (!job.Slopes(row).any()) continue;
    const Index target = ClassOf(job.label, row, weight.rows);
    for (Index k = 0; job.data_grad.wanted() && k < data.cols; ++k) job.CorrectData(row, target, k);
    for (Index k = 0; job.weight_grad.wanted() && k < data.cols; ++k)
      job.CorrectWeight(row, target, k);
  }
}

template <class T>
void Run(const SumOfSquares<cpu, T>& job, const Device&) {
  *job.sum = LongDot(job.values.dptr_, job.values.dptr_, ElementCount(job.values));
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(MarginLayerForward)
MXOP_CPU_KERNEL(MarginLayerBackward)
MXOP_CPU_KERNEL(SumOfSquares)
