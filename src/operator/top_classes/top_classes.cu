#include "operator/margin_softmax_loss/chunks_cuda.h"
#include "operator/margin_softmax_loss/target_angle_cuda.h"
#include "operator/top_classes/top_classes.h"

namespace mxop::cuda {
namespace {

// A thread takes one row through one slice of the centres, with a heap of its own.
template <class T>
struct Scratch {
  Scratch(Arena& arena, const TopClasses<gpu, T>& job, Rounding rounding)
      : walk(arena, job, rounding, {}),
        k(job.top.k),
        slices(SliceCount(job.data.rows * k, walk.chunks.largest())),
        heaps(arena.Take<Candidate<T>>(job.data.rows * slices * k)) {}

  // As many as 16 MiB of float64 heaps allow, while each thread still reads several centres.
  static Index SliceCount(Index candidates_in_slice, Index chunk_centres) {
    constexpr Index kMostCandidates = 1 << 20, kCentresPerThread = 16;
    return std::max<Index>(1, std::min(kMostCandidates / std::max<Index>(candidates_in_slice, 1),
                                       chunk_centres / kCentresPerThread));
  }

  __device__ BestClasses<T> Best(Index n, Index slice) const {
    return {heaps + (n * slices + slice) * k, k};
  }

  ForwardWalk<T> walk;
  Index k, slices;
  Candidate<T>* heaps;
};

template <class T>
void StartRows(const TopClasses<gpu, T>& job, const Scratch<T>& scratch, const Device& device) {
  ForEach<Warp>(device, PaddedBatch(job.data.rows), [=] __device__(Warp warp, Index n) {
    const bool exists = n < job.data.rows;
    scratch.walk.operands.PutDirection(warp, n, exists,
                                       exists ? ExactInverseLength<T>(warp, job.data, n) : 0);
  });
  Fill(device, RowMajor(scratch.heaps, job.data.rows, scratch.slices * scratch.k), Candidate<T>{});
}

// Neighbouring threads take neighbouring rows, so they read the products together.
template <class T>
void OfferChunk(const TopClasses<gpu, T>& job, const Matrix<T>& products, Index first_centre,
                const Scratch<T>& scratch, const Device& device) {
  const Index batch = job.data.rows;
  const T hidden = kHidden<T>;
  ForEach<Thread>(device, scratch.slices * batch, [=] __device__(Thread, Index item) {
    const Index slice = item / batch, n = item % batch;
    const BestClasses<T> best = scratch.Best(n, slice);
    T bar = best.bar();
    for (Index i = slice; i < products.rows; i += scratch.slices) {
      const T product = products(i, n), cosine = product * scratch.walk.to_cosine[i];
      if (product == hidden || cosine <= bar) continue;
      best.Offer(cosine, job.ClassOf(first_centre + i));
      bar = best.bar();
    }
  });
}

// Each round merges the upper half of a row's heaps into the lower half.
template <class T>
void FinishRows(const TopClasses<gpu, T>& job, const Scratch<T>& scratch, const Device& device) {
  ForEach<Warp>(device, job.data.rows, [=] __device__(Warp warp, Index n) {
    for (Index left = scratch.slices; left > 1; left = CeilDiv(left, 2)) {
      Spread(warp, 0, left / 2, [&](Index slice) {
        scratch.Best(n, slice).OfferAll(scratch.Best(n, left - 1 - slice));
      });
      warp.Sync();
    }
    if (warp.rank() == 0) job.top.Put(n, scratch.Best(n, 0));
  });
}

template <class T>
void Run(const TopClasses<gpu, T>& job, const Device& device) {
  const Rounding rounding(device, job.options.precision);
  const Scratch<T> scratch =
      CarveWorkspace(device, [&](Arena& arena) { return Scratch<T>(arena, job, rounding); });
  const Result<gpu, 1, T> nowhere{{nullptr, mshadow::Shape1(0)}, Request::kSkip};
  StartRows(job, scratch, device);
  scratch.walk.chunks.ForEach([&](const Chunk& chunk) {
    OfferChunk(job, scratch.walk.Multiply(device, chunk, nowhere), chunk.first, scratch, device);
  });
  FinishRows(job, scratch, device);
}

template <class T>
void Run(const MergeTopClasses<gpu, T>& job, const Device& device) {
  Candidate<T>* scratch = CarveWorkspace(
      device, [&](Arena& arena) { return arena.Take<Candidate<T>>(job.batch() * job.top.k); });
  ForEach<Thread>(device, job.batch(), [=] __device__(Thread, Index n) { job.Put(n, scratch); });
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(TopClasses)
MXOP_CUDA_KERNEL(MergeTopClasses)
