// What the GPU's forward and backward passes share: the walk over the centres, a chunk at a time.
//
// cuBLAS multiplies a chunk's weights, as they are, with the data's directions. The kernels that
// read those products divide them by the weights' lengths on the way, so the kept array holds
// products rather than cosines. It is laid out centre by centre, as on the CPU.
#pragma once

#include "kernel/cuda/rounded_gemm.h"
#include "kernel/cuda/rows.h"
#include "kernel/cuda/targets.h"
#include "operator/margin_softmax_loss/margin_softmax_loss.h"

namespace mxop::cuda {

// Whole classes, within half of the 64 MiB that kKeptCosineBytes leaves to the workspace.
template <class T>
Index ChunkCentres(const MarginSoftmaxInputs& job) {
  constexpr Index kChunkBytes = 32 << 20;
  const Index copies = job.options.precision == Precision::kBfloat16 ? 1 : 0;
  const Index elements = (1 + copies) * PaddedBatch(job.data.rows) +
                         (copies + (job.weight.is_narrow() ? 2 : 0)) * job.weight.cols;
  const Index class_bytes = std::max<Index>(elements, 1) * sizeof(T) * job.options.sub_centers;
  return std::max<Index>(1, std::min(job.classes(), kChunkBytes / class_bytes)) *
         job.options.sub_centers;
}

template <class T>
Matrix<T> KeptProducts(float* words, Index centres, Index batch) {
  return RowMajor(reinterpret_cast<T*>(words), centres, PaddedBatch(batch));
}

template <class T>
Matrix<T> TakeRows(Arena& arena, Index rows, Index cols) {
  return RowMajor(arena.Take<T>(rows * cols), rows, cols);
}

// Room for a chunk of narrow rows in T. Other rows need none.
template <class T>
Matrix<T> TakeWideRows(Arena& arena, const StoredRows& stored, Index rows) {
  return TakeRows<T>(arena, stored.is_narrow() ? rows : 0, stored.cols);
}

template <class T>
Matrix<T> ReadRows(const Device& device, const StoredRows& stored, Index first, Index count,
                   const Matrix<T>& buffer) {
  if (!stored.is_narrow()) return stored.As<T>().Rows(first, count);
  Assign(device, buffer.Rows(0, count),
         [=] __device__(Index row, Index col) { return stored.Get<T>(first + row, col); });
  return buffer.Rows(0, count);
}

inline Targets TakeTargets(Arena& arena, const MarginSoftmaxInputs& job) {
  return {arena, job.data.rows, job.classes(), job.options.first_class};
}

inline void ReadTargets(const Device& device, const Targets& targets,
                        const MarginSoftmaxInputs& job) {
  targets.Read(device, job.label,
               [=] __device__(Index, double label) { return job.HasNoTargetHere(label); });
}

inline void RequireValid(const Device& device, const Targets& targets,
                         const MarginSoftmaxInputs& job) {
  targets.RequireValid(device, job.label,
                       [&](double label, Index row) { job.FailBadLabel(label, row); });
}

// Whether this centre belongs to the class `target`.
__device__ inline bool IsCentreOf(Index centre, Index target, Index sub_centers) {
  return centre >= target * sub_centers && centre < (target + 1) * sub_centers;
}

// Zero for a row that is not `wanted`.
template <class T>
__device__ void PutDirection(Warp warp, T* direction, const StoredRows& data, Index n, bool wanted,
                             double inverse_length) {
  Spread(warp, 0, data.cols,
         [&](Index i) { direction[i] = wanted ? data.Get<T>(n, i) * inverse_length : 0; });
}

// Into `own`, and into `all` from `first_centre` on if that is wanted.
template <class T>
void MeasureCentres(const Matrix<T>& weight, Index first_centre, const Result<gpu, 1, T>& all,
                    T* own, const Device& device) {
  ForEach<Warp>(device, weight.rows, [=] __device__(Warp warp, Index i) {
    const T inverse_length = InverseLength<T>(Length(warp, weight.Row(i), weight.cols));
    if (warp.rank() == 0) all.Put(first_centre + i, own[i] = inverse_length);
  });
}

// Of each class's centres, leaves a sample the first of the nearest, and any NaN.
template <class T>
void HideFartherCentres(const Device& device, const Matrix<T>& products, const T* inverse_lengths,
                        Index sub_centers) {
  if (sub_centers == 1) return;
  const T hidden = kHidden<T>;
  ForEach<Thread>(
      device, products.rows / sub_centers * products.cols, [=] __device__(Thread, Index item) {
        const Index first = item / products.cols * sub_centers, n = item % products.cols;
        Index nearest = first;
        T best = hidden;
        for (Index i = first; i < first + sub_centers; ++i) {
          const T cosine = products(i, n) * inverse_lengths[i];
          if (cosine > best || cosine != cosine) best = cosine, nearest = i;
        }
        for (Index i = first; i < first + sub_centers; ++i) {
          if (i != nearest) products(i, n) = hidden;
        }
      });
}

}  // namespace mxop::cuda
