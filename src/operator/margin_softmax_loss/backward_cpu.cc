#include "kernel/cpu/exp.h"
#include "operator/margin_softmax_loss/class_blocks_cpu.h"
#include "operator/margin_softmax_loss/target_angle_cpu.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class T>
struct RowGradScratch {
  WideRows<T> data, weight, data_grad;
};

template <class T>
struct BlockScratch {
  Matrix<T> cosine_grads;  // g / |w|.
  T* radial;               // sum_n g_n c_n / |w| for each centre.
  T* packed_weight;
  Matrix<T> direction_grads;  // sum_j g_j v_j over this thread's blocks.
  WideRows<T> data, weight, weight_grad;
  RoundedGemm<T> gemm;
};

template <class T>
struct Scratch {
  RowFactors<T> factors;
  Matrix<T> directions;
  T* packed_directions;
  T* packed_directions_transposed;
  std::vector<RowGradScratch<T>> row_threads;
  std::vector<BlockScratch<T>> block_threads;
};

// Fills own.cosine_grads and own.radial. `cosines` may be own.cosine_grads itself.
template <class T, bool kHasRule>
void DifferentiateCosines(const Matrix<T>& cosines, const T* inverse_lengths,
                          const MarginSoftmaxOptions& options, const RowFactors<T> rows,
                          const BlockScratch<T>& own) {
  const T scale = options.scale, filter_above = options.filter_above();
  for (Index i = 0; i < cosines.rows; ++i) {
    const T* row = cosines.Row(i);
    T* grads = own.cosine_grads.Row(i);
    const T inverse_length = inverse_lengths[i];
    Vec<T> radial{};
    for (Index n = 0, size = cosines.cols; n < size; n += kLanes<T>) {
      const Vec<T> factor = Load(rows.others + n), uniform = Load(rows.uniform + n);
      // An ignored row may hold anything, NaN included.
      const Vec<T> cosine = Abs(factor) + Abs(uniform) == 0 ? Splat(kHidden<T>) : Load(row + n);
      const NegativeRule<Vec<T>> rule{Splat(filter_above), Load(rows.hard_above + n),
                                      Load(rows.hard_shift + n)};
      const Vec<T> value = kHasRule ? rule.Value(cosine) : cosine;
      Vec<T> grad = factor * Exp((value - Load(rows.top_cosine + n)) * scale) + uniform;
      if constexpr (kHasRule) grad *= rule.Slope(cosine);
      grad = cosine == kHidden<T> ? Vec<T>{} : grad;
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

// grad += factor * (b * b_scale - cosine * a * a_scale): the part of one direction across another.
template <class T>
void AddAcross(T* grad, double factor, const T* a, double a_scale, const T* b, double b_scale,
               double cosine, Index dim) {
  ForEachVector<double>(dim, [=](Index i, Index n) {
    const Vec<double> across = LoadScaled(b, b_scale, i, n) - cosine * LoadScaled(a, a_scale, i, n);
    const Vec<double> sum = LoadScaled(grad, 1, i, n) + factor * across;
    for (int lane = 0; lane < n; ++lane) grad[i + lane] = sum[lane];
  });
}

template <class T>
class Backward {
 public:
  Backward(const MarginSoftmaxBackward<cpu, T>& job, const Device& device)
      : job_(job),
        batch_(job.data.rows),
        dim_(job.data.cols),
        kept_(KeptCosines<T>(job.kept_cosines.dptr_, job.KeptCentres(job.kept_centres[0]), batch_)),
        targets_(ReadTargets(job)),
        blocks_(job, device),
        scratch_(CarveWorkspace(device, [&](Arena& arena) { return Layout(arena, device); })) {}

  void Run() {
    const int row_threads = scratch_.row_threads.size();
    ParallelFor(row_threads, scratch_.directions.rows,
                [&](Index n, int thread) { StartRow(n, scratch_.row_threads[thread]); });
    if (!job_.data_grad.wanted() && !job_.weight_grad.wanted()) return;
    const RoundedGemm<T>& gemm = scratch_.block_threads[0].gemm;
    directions_ = gemm.Pack(scratch_.directions.Rows(0, batch_), scratch_.packed_directions);
    if (Recomputes()) {
      directions_transposed_ =
          gemm.Pack(scratch_.directions.Transposed(), scratch_.packed_directions_transposed);
    }
    Parallel(blocks_.threads(), [&](int thread) {
      [[maybe_unused]] const FlushDenormals flush;
      const BlockScratch<T>& own = scratch_.block_threads[thread];
      Fill(own.direction_grads, T{0});
      blocks_.ForEach(thread, [&](Range centres, Range next) { RunBlock(centres, next, own); });
    });
    if (!job_.data_grad.wanted()) return;
    ParallelFor(row_threads, batch_,
                [&](Index n, int thread) { FinishDataGrad(n, scratch_.row_threads[thread]); });
  }

 private:
  bool Recomputes() const { return kept_.rows < job_.weight.rows; }

  Scratch<T> Layout(Arena& arena, const Device& device) const {
    const Index padded = VectorBatch<T>(batch_), block = blocks_.largest();
    const Index data_grad_dim = job_.data_grad.wanted() ? dim_ : 0;
    const auto row_scratch = [&](Arena& own) {
      return RowGradScratch<T>{
          {own, job_.data, 1}, {own, job_.weight, 1}, {own, job_.data_grad, 1}};
    };
    const auto block_scratch = [&](Arena& own) {
      return BlockScratch<T>{
          own.TakeMatrix<T>(block, padded),
          own.Take<T>(block),
          own.Take<T>(PackedSize<T>(block, data_grad_dim)),
          own.TakeMatrix<T>(batch_, data_grad_dim),
          {own, job_.data, 1},
          {own, job_.weight, block},
          {own, job_.weight_grad, block},
          {own, job_.options.precision, device.isa, block, std::max(dim_, padded)}};
    };
    return {
        RowFactors<T>(arena, padded),
        arena.TakeMatrix<T>(padded, dim_),
        arena.Take<T>(PackedSize<T>(batch_, dim_)),
        arena.Take<T>(Recomputes() ? PackedSize<T>(dim_, padded) : 0),
        ForEachThread(arena, ThreadsFor(device.threads, 1.0 * batch_ * dim_, batch_), row_scratch),
        ForEachThread(arena, blocks_.threads(), block_scratch)};
  }

  void StartRow(Index n, const RowGradScratch<T>& own) const {
    job_.StartRow(n, scratch_.factors);
    if (!job_.Counts(n)) return Fill(scratch_.directions.Rows(n, 1), T{0});
    PutScaled<T>(scratch_.directions.Row(n), own.data.ReadRow(n), job_.Summary(n).inverse_length,
                 dim_);
  }

  void RunBlock(Range centres, Range next, const BlockScratch<T>& own) const {
    const Matrix<T> weight = own.weight.Read(centres);
    const T* inverse_lengths = job_.inverse_lengths.dptr_ + centres.begin;
    const bool is_kept = centres.end <= kept_.rows;
    const Matrix<T> cosines =
        is_kept ? RowsOf(kept_, centres) : own.cosine_grads.Rows(0, centres.size());
    if (!is_kept) {
      own.gemm.Multiply(weight, directions_transposed_, cosines);
      MakeCosines(cosines, inverse_lengths, job_.options.sub_centers);
      HideTargets(cosines, centres, targets_, job_.options.sub_centers);
    }
    const auto differentiate = job_.options.has_negative_rule() ? DifferentiateCosines<T, true>
                                                                : DifferentiateCosines<T, false>;
    differentiate(cosines, inverse_lengths, job_.options, scratch_.factors, own);

    const Matrix<T> grads = own.cosine_grads.Block(0, 0, centres.size(), batch_);
    const Lookahead next_block = {MemoryOf<T>(job_.weight, next),
                                  next.end <= kept_.rows ? MemoryOf(RowsOf(kept_, next)) : Span{}};
    if (job_.data_grad.wanted()) {
      own.gemm.Multiply(grads.Transposed(), own.gemm.Pack(weight, own.packed_weight),
                        own.direction_grads, Update<T>::Add(),
                        job_.weight_grad.wanted()
                            ? Lookahead{MemoryOf<T>(job_.weight_grad, centres)}
                            : next_block);
    }
    own.weight_grad.Write(centres, [&](const Matrix<T>& weight_grad, bool add) {
      own.gemm.Multiply(grads, directions_, weight_grad, Update<T>::AddIf(add), next_block);
      RemoveRadialPart(weight, inverse_lengths, own.radial, weight_grad);
      AddTargets(weight, centres, weight_grad, own);
    });
  }

  // In the order of the rows, so that repeated labels give the same bits on each run.
  void AddTargets(const Matrix<T>& weight, Range centres, const Matrix<T>& weight_grad,
                  const BlockScratch<T>& own) const {
    for (Index n = 0; n < batch_; ++n) {
      const Index first = targets_[n] * job_.options.sub_centers;
      if (first < centres.begin || first >= centres.end) continue;
      const RowSummary& row = job_.Summary(n);
      const Index i = job_.TargetRow(targets_[n], row.target) - centres.begin;
      AddAcross(weight_grad.Row(i), scratch_.factors.target[n] * row.target.inverse_length,
                weight.Row(i), row.target.inverse_length, own.data.ReadRow(n), row.inverse_length,
                row.target.cosine, dim_);
    }
  }

  void FinishDataGrad(Index n, const RowGradScratch<T>& own) const {
    own.data_grad.Write({n, n + 1}, [&](const Matrix<T>& grad, bool add) {
      if (!job_.Counts(n)) return add ? void() : Fill(grad, T{0});
      T* sum = scratch_.block_threads[0].direction_grads.Row(n);
      for (int thread = 1; thread < blocks_.threads(); ++thread) {
        AddScaled(sum, scratch_.block_threads[thread].direction_grads.Row(n), T{1}, dim_);
      }
      const T* direction = scratch_.directions.Row(n);
      AddScaled(sum, direction, -Dot(sum, direction, dim_), dim_);
      const RowSummary& row = job_.Summary(n);
      if (targets_[n] != kIgnored) {
        AddAcross(sum, scratch_.factors.target[n], own.data.ReadRow(n), row.inverse_length,
                  own.weight.ReadRow(job_.TargetRow(targets_[n], row.target)),
                  row.target.inverse_length, row.target.cosine, dim_);
      }
      PutScaled<T>(grad.data, sum, row.inverse_length, dim_, add);
    });
  }

  const MarginSoftmaxBackward<cpu, T>& job_;
  const Index batch_, dim_;
  const Matrix<T> kept_;
  const std::vector<Index> targets_;
  const ClassBlocks<T> blocks_;
  const Scratch<T> scratch_;
  Panels<T> directions_{}, directions_transposed_{};
};

template <class T>
void Run(const MarginSoftmaxBackward<cpu, T>& job, const Device& device) {
  Backward<T>(job, device).Run();
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(MarginSoftmaxBackward)
