// What the GPU's passes over the centres share: the walk, a chunk at a time, and its products.
//
// cuBLAS multiplies a chunk's weights with the data's directions. The kernels that read those
// products divide them by the weights' lengths on the way, so the kept array holds products rather
// than cosines. It is laid out centre by centre, as on the CPU.
//
// Weights that must be widened or rounded are "staged": copied by a kernel that runs anyway.
// For float16, that copy is multiplied by a power of two which brings its length near 1.
#pragma once

#include "kernel/cuda/rounded_gemm.h"
#include "operator/margin_softmax_loss/margin_softmax_loss.h"

namespace mxop::cuda {

struct Chunk {
  Index first, count;
  bool is_kept;  // Whether its products go from the forward to the backward pass.
};

// Chunks of whole classes: first the kept centres, and then the others.
class Chunks {
 public:
  // `centre_bytes` is the workspace that a centre needs, apart from its staged copy. Room for a
  // 16-bit copy is always counted, so that all precisions take the same number of chunks.
  Chunks(const MarginSoftmaxInputs& job, Index kept, Index centre_bytes, Index staged_bytes)
      : each_(job.options.sub_centers), kept_(kept / each_), all_(job.classes()) {
    // Of the 64 MiB that kKeptCosineBytes leaves. 16-bit gradients of products that were not kept
    // come on top.
    constexpr Index kChunkBytes = 48 << 20;
    const Index bytes = centre_bytes + std::max<Index>(staged_bytes, 2) * job.weight.cols;
    most_ = std::max<Index>(1, kChunkBytes / (std::max<Index>(bytes, 1) * each_));
  }

  Index largest() const { return each_ * std::max(EvenSize(kept_), EvenSize(all_ - kept_)); }
  Index largest_not_kept() const { return each_ * EvenSize(all_ - kept_); }

  // After the last comes one without centres.
  Chunk After(const Chunk& chunk) const {
    const Index first = (chunk.first + chunk.count) / each_;
    const bool is_kept = first < kept_;
    const Index count = is_kept ? std::min(EvenSize(kept_), kept_ - first)
                                : std::min(EvenSize(all_ - kept_), all_ - first);
    return {first * each_, count * each_, is_kept};
  }
  Chunk First() const { return After({}); }

  template <class Body>
  void ForEach(const Body& body) const {
    for (Chunk chunk = First(); chunk.count > 0; chunk = After(chunk)) body(chunk);
  }

 private:
  // A short last chunk would leave most of the GPU idle.
  Index EvenSize(Index classes) const {
    constexpr Index kTile = 128;  // Of cuBLAS's kernels.
    if (classes <= most_) return classes;
    return std::min(most_, RoundUp(CeilDiv(classes, CeilDiv(classes, most_)), kTile));
  }

  Index each_, kept_, all_, most_;
};

template <class T>
Matrix<T> TakeRows(Arena& arena, Index rows, Index cols) {
  return RowMajor(arena.Take<T>(rows * cols), rows, cols);
}

// A GPU keeps all that fits, whether or not a backward pass is expected. That costs it nothing, and
// saves that pass a wait to find out.
template <class T>
Matrix<T> KeptProducts(const MarginSoftmaxInputs& job, const Tensor<gpu, 1, float>& words,
                       bool wanted = true) {
  return RowMajor(wanted ? reinterpret_cast<T*>(words.dptr_) : nullptr,
                  job.CentresThatFit<T>(ElementCount(words)), PaddedBatch(job.data.rows));
}

// Not fused with a later subtraction, so that a row's top cosine minus itself is exactly zero.
template <class T>
__device__ T Cosine(T product, T to_cosine) {
  return std::fma(product, to_cosine, T{0});
}

// The two operands of the cosines' product.
template <class T>
class Operands {
 public:
  // The size of an element of the staged weights, or 0 if they are multiplied where they lie.
  static Index StagedBytes(const MarginSoftmaxInputs& job, Rounding rounding) {
    return rounding.is_narrow() ? 2 : rounding.rounds() || job.weight.is_narrow() ? sizeof(T) : 0;
  }

  Operands(Arena& arena, const MarginSoftmaxInputs& job, Rounding rounding, Index chunk_centres)
      : data_(job.data),
        weight_(job.weight),
        sub_centers_(job.options.sub_centers),
        stages_(StagedBytes(job, rounding) != 0),
        directions_(arena, rounding, PaddedBatch(data_.rows), data_.cols),
        staged_(arena, rounding, stages_ ? chunk_centres : 0, data_.cols) {}

  MXOP_SHARED bool stages() const { return stages_; }
  MXOP_SHARED Rounding rounding() const { return staged_.rounding; }

  // What a centre is multiplied by when it is staged.
  __device__ T Scale(T inverse_length) const {
    return rounding().needs_scaling() ? PowerOfTwoBelow(inverse_length) : 1;
  }
  // What turns its products into cosines.
  __device__ T ToCosine(T inverse_length) const {
    return rounding().needs_scaling() ? inverse_length / Scale(inverse_length) : inverse_length;
  }

  // Zero for a row that is not `wanted`, which may hold anything, or be padding.
  __device__ void PutDirection(Warp warp, Index n, bool wanted, double inverse_length) const {
    SpreadPacks<T>(warp, data_.cols, [&](Index first, Index count) {
      Pack<T> pack = wanted ? Load<T>(data_, n, first) : Pack<T>{};
      for (int i = 0; wanted && i < Pack<T>::kSize; ++i) pack[i] *= inverse_length;
      directions_.Put(n, first, pack, count);
    });
  }

  __device__ void Stage(Warp warp, const Chunk& chunk, Index i, T inverse_length) const {
    if (!stages_) return;
    const T scale = Scale(inverse_length);
    SpreadPacks<T>(warp, weight_.cols, [&](Index first, Index count) {
      staged_.Put(i, first, Load<T>(weight_, chunk.first + i, first) * scale, count);
    });
  }

  Factor<T> Directions(Index rows) const { return directions_.Corner(rows, data_.cols); }
  Factor<T> Weight(const Chunk& chunk) const {
    return stages_ ? staged_.Corner(chunk.count, weight_.cols)
                   : Factor<T>(rounding(), weight_.As<T>().Rows(chunk.first, chunk.count));
  }

  // Of a chunk that is staged. Of each class's centres, it leaves a sample the first of the
  // nearest, and any NaN.
  void Multiply(const Device& device, const Chunk& chunk, const T* inverse_lengths,
                const Matrix<T>& products) const {
    Gemm(device, Weight(chunk), Directions(products.cols).Transposed(), products);
    if (sub_centers_ == 1) return;
    const Operands self = *this;
    const Index each = sub_centers_;
    const T hidden = kHidden<T>;
    ForEachElement(device, 1, products.rows / each, products.cols,
                   [=] __device__(Index, Index group, Index n) {
                     const Index first = group * each;
                     Index nearest = first;
                     T best = hidden;
                     for (Index i = first; i < first + each; ++i) {
                       const T cosine = products(i, n) * self.ToCosine(inverse_lengths[i]);
                       if (cosine > best || cosine != cosine) best = cosine, nearest = i;
                     }
                     for (Index i = first; i < first + each; ++i) {
                       if (i != nearest) products(i, n) = hidden;
                     }
                   });
  }

 private:
  StoredRows data_, weight_;
  Index sub_centers_;
  bool stages_;
  Factor<T> directions_, staged_;
};

// In T where that is safe: most GPUs take longer over a root in double than over reading the row.
template <class T>
__device__ T InverseLengthOfCentre(Warp warp, const StoredRows& weight, Index centre) {
  T squares = 0;
  SpreadPacks<T>(warp, weight.cols, [&](Index first, Index) {
    const Pack<T> pack = Load<T>(weight, centre, first);
    for (int i = 0; i < Pack<T>::kSize; ++i) squares += pack[i] * pack[i];
  });
  squares = Sum(warp, squares);
  if (IsSafeSumOfSquares(squares)) return 1 / std::sqrt(squares);
  const auto element = [&](Index i) { return weight.Get<T>(centre, i); };
  return InverseLength<T>(RescaledLength<T>(warp, weight.cols, element));
}

// The walk of a forward pass, which also measures the centres.
template <class T>
struct ForwardWalk {
  // If `kept` has rows but no data, the chunks are those that it would give, and so are the bits.
  ForwardWalk(Arena& arena, const MarginSoftmaxInputs& job, Rounding rounding,
              const Matrix<T>& kept)
      : weight(job.weight),
        kept(kept),
        chunks(job, kept.rows, kept.rows < weight.rows ? PaddedBatch(job.data.rows) * sizeof(T) : 0,
               Operands<T>::StagedBytes(job, rounding)),
        operands(arena, job, rounding, chunks.largest()),
        not_kept(TakeRows<T>(arena, kept.data ? chunks.largest_not_kept() : chunks.largest(),
                             PaddedBatch(job.data.rows))),
        inverse_lengths(arena.Take<T>(chunks.largest())),
        to_cosine(arena.Take<T>(chunks.largest())) {}

  // Returns the chunk's products, and fills `to_cosine` for them. `all` is for all centres.
  Matrix<T> Multiply(const Device& device, const Chunk& chunk, const Result<gpu, 1, T>& all) const {
    const ForwardWalk walk = *this;
    ForEach<Warp>(device, chunk.count, [=] __device__(Warp warp, Index i) {
      const T inverse_length = InverseLengthOfCentre<T>(warp, walk.weight, chunk.first + i);
      walk.operands.Stage(warp, chunk, i, inverse_length);
      if (warp.rank() != 0) return;
      all.Put(chunk.first + i, walk.inverse_lengths[i] = inverse_length);
      walk.to_cosine[i] = walk.operands.ToCosine(inverse_length);
    });
    const Matrix<T> products = chunk.is_kept && kept.data ? kept.Rows(chunk.first, chunk.count)
                                                          : not_kept.Rows(0, chunk.count);
    operands.Multiply(device, chunk, inverse_lengths, products);
    return products;
  }

  StoredRows weight;
  Matrix<T> kept;
  Chunks chunks;
  Operands<T> operands;
  Matrix<T> not_kept;
  T *inverse_lengths, *to_cosine;  // For one chunk.
};

}  // namespace mxop::cuda
