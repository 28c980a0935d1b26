#include "operator/margin_softmax_loss/cosine_grads_cpu.h"
#include "operator/margin_softmax_loss/row_grads_cpu.h"
#include "operator/margin_softmax_loss/sampled_gradient/listed_backward_cpu.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class T>
struct BlockScratch {
  Matrix<T> cosine_grads;  // g / |w|.
  T* radial;               // sum_n g_n c_n / |w| for each centre.
  T* packed_weight;
  WideRows<T> weight, weight_grad;
  RoundedGemm<T> gemm;
};

template <class T>
struct Scratch {
  RowGrads<T> rows;
  T* packed_directions;
  T* packed_directions_transposed;
  std::vector<BlockScratch<T>> threads;
};

// Fills own.cosine_grads and own.radial. `cosines` may be own.cosine_grads itself.
template <bool kHasRule, bool kDraws, class T>
void DifferentiateCosines(const MarginSoftmaxBackward<cpu, T>& job, const Matrix<T>& cosines,
                          Index first_centre, const RowFactors<T>& rows,
                          const BlockScratch<T>& own) {
  const CosineGrads<T, kHasRule, kDraws> differentiate(job.options, rows);
  const DrawKeys keys = job.Keys();
  for (Index i = 0; i < cosines.rows; ++i) {
    const T* row = cosines.Row(i);
    T* grads = own.cosine_grads.Row(i);
    const T inverse_length = job.inverse_lengths.dptr_[first_centre + i];
    const Keys<T> centre_keys = Keys<T>{} + keys.OfCentre(first_centre + i);
    Vec<T> radial{};
    for (Index n = 0, size = cosines.cols; n < size; n += kLanes<T>) {
      const auto [cosine, grad] = differentiate(Load(row + n), centre_keys, AdjacentRows<T>{n});
      radial += grad * cosine;
      Store(grads + n, grad * inverse_length);
    }
    own.radial[i] = Sum(radial) * inverse_length;
  }
}

// weight_grad -= radial * v, the part of the gradient that would only change the rows' lengths.
template <class T>
void RemoveRadialPart(const Matrix<T>& weight, const T* inverse_lengths, const T* radial,
                      const Matrix<T>& weight_grad) {
  for (Index i = 0; i < weight.rows; ++i) {
    const T* w = weight.Row(i);
    T* grad = weight_grad.Row(i);
    // Two factors, since their product can leave T's range where the result does not.
    const T inverse_length = inverse_lengths[i], amount = radial[i];
    ForEachVector<T>(weight.cols, [=](Index k, Index n) {
      Store(grad + k, Load(grad + k, n) - amount * (Load(w + k, n) * inverse_length), n);
    });
  }
}

template <class T>
class DenseBackward {
 public:
  DenseBackward(const MarginSoftmaxBackward<cpu, T>& job, bool draws, const Device& device)
      : job_(job),
        batch_(job.data.rows),
        dim_(job.data.cols),
        draws_(draws),
        kept_(KeptCosines<T>(job.kept_cosines.dptr_, job.KeptCentres(job.kept_centres[0]), batch_)),
        targets_(ReadTargets(job)),
        blocks_(BlocksOfCentres<T>(job, device)),
        scratch_(CarveWorkspace(device, [&](Arena& arena) { return Layout(arena, device); })) {}

  void Run() {
    const RowGrads<T>& rows = scratch_.rows;
    if (!rows.Start()) return;
    const RoundedGemm<T>& gemm = scratch_.threads[0].gemm;
    directions_ = gemm.Pack(rows.directions.Rows(0, batch_), scratch_.packed_directions);
    if (Recomputes()) {
      directions_transposed_ =
          gemm.Pack(rows.directions.Transposed(), scratch_.packed_directions_transposed);
    }
    rows.SumOverClasses([&](int thread, const Matrix<T>& direction_grads) {
      blocks_.ForEach(thread, [&](Range centres, Range next) {
        RunBlock(centres, next, direction_grads, thread);
      });
    });
  }

 private:
  bool Recomputes() const { return kept_.rows < job_.weight.rows; }

  Scratch<T> Layout(Arena& arena, const Device& device) const {
    const Index padded = VectorBatch<T>(batch_), block = blocks_.largest();
    const auto block_scratch = [&](Arena& own) {
      return BlockScratch<T>{
          own.TakeMatrix<T>(block, padded),
          own.Take<T>(block),
          own.Take<T>(job_.data_grad.wanted() ? PackedSize<T>(block, dim_) : 0),
          {own, job_.weight, block},
          {own, job_.weight_grad, block},
          {own, job_.options.precision, device.isa, block, std::max(dim_, padded)}};
    };
    return {{arena, job_, targets_, padded, blocks_.threads(), device},
            arena.Take<T>(PackedSize<T>(batch_, dim_)),
            arena.Take<T>(Recomputes() ? PackedSize<T>(dim_, padded) : 0),
            ForEachThread(arena, blocks_.threads(), block_scratch)};
  }

  void RunBlock(Range centres, Range next, const Matrix<T>& direction_grads, int thread) const {
    const BlockScratch<T>& own = scratch_.threads[thread];
    const Matrix<T> weight = own.weight.Read(centres);
    const T* inverse_lengths = job_.inverse_lengths.dptr_ + centres.begin;
    const bool is_kept = centres.end <= kept_.rows;
    const Matrix<T> cosines =
        is_kept ? RowsOf(kept_, centres) : own.cosine_grads.Rows(0, centres.size());
    if (!is_kept) {
      own.gemm.Multiply(weight, directions_transposed_, cosines);
      ScaleProducts(cosines, inverse_lengths);
      HideFartherCentres(cosines, job_.options.sub_centers);
      HideTargets(cosines, centres, targets_, job_.options.sub_centers);
    }
    // An absent rule changes no cosine, so one version serves all draws.
    const auto differentiate = draws_ ? DifferentiateCosines<true, true, T>
                               : job_.options.has_negative_rule()
                                   ? DifferentiateCosines<true, false, T>
                                   : DifferentiateCosines<false, false, T>;
    differentiate(job_, cosines, centres.begin, scratch_.rows.factors, own);

    const Matrix<T> grads = own.cosine_grads.Block(0, 0, centres.size(), batch_);
    const Lookahead next_block = {MemoryOf<T>(job_.weight, next),
                                  next.end <= kept_.rows ? MemoryOf(RowsOf(kept_, next)) : Span{}};
    if (job_.data_grad.wanted()) {
      own.gemm.Multiply(grads.Transposed(), own.gemm.Pack(weight, own.packed_weight),
                        direction_grads.Rows(0, batch_), Update<T>::Add(),
                        job_.weight_grad.wanted()
                            ? Lookahead{MemoryOf<T>(job_.weight_grad, centres)}
                            : next_block);
    }
    own.weight_grad.Write(centres, [&](const Matrix<T>& weight_grad, bool add) {
      own.gemm.Multiply(grads, directions_, weight_grad, Update<T>::AddIf(add), next_block);
      RemoveRadialPart(weight, inverse_lengths, own.radial, weight_grad);
      scratch_.rows.AddTargets(weight, centres, weight_grad, thread);
    });
  }

  const MarginSoftmaxBackward<cpu, T>& job_;
  const Index batch_, dim_;
  const bool draws_;
  const Matrix<T> kept_;
  const std::vector<Index> targets_;
  const ClassBlocks blocks_;
  const Scratch<T> scratch_;
  Panels<T> directions_{}, directions_transposed_{};
};

template <class T>
void Run(const MarginSoftmaxBackward<cpu, T>& job, const Device& device) {
  const Pairs pairs = job.seed ? static_cast<Pairs>(job.kept_centres[1]) : Pairs::kAll;
  if ((pairs == Pairs::kListed || pairs == Pairs::kWeighed) && job.CanListPairs()) {
    return ListedBackward<T>(job, pairs == Pairs::kWeighed, device).Run();
  }
  DenseBackward<T>(job, pairs == Pairs::kDrawn, device).Run();
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(MarginSoftmaxBackward)
