// The part of the CPU's backward pass that goes row by row: all but the sums over the other
// classes.
#pragma once

#include "kernel/cpu/exp.h"
#include "operator/margin_softmax_loss/class_blocks_cpu.h"
#include "operator/margin_softmax_loss/target_angle_cpu.h"

namespace mxop::MXOP_TARGET {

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
class RowGrads {
 public:
  // `padded` rows get directions. Those that do not count get zeros.
  RowGrads(Arena& arena, const MarginSoftmaxBackward<cpu, T>& job,
           const std::vector<Index>& targets, Index padded, int block_threads, const Device& device)
      : factors(arena, padded),
        directions(arena.TakeMatrix<T>(padded, job.data.cols)),
        job_(job),
        targets_(targets),
        batch_(job.data.rows),
        dim_(job.data.cols),
        row_threads_(ThreadsFor(device.threads, 1.0 * batch_ * dim_, batch_)),
        threads_(ForEachThread(
            arena, std::max(row_threads_, block_threads),
            [&](Arena& own) {
              return Windows{{own, job.data, 1}, {own, job.weight, 1}, {own, job.data_grad, 1}};
            })),
        direction_grads_(ForEachThread(arena, block_threads, [&](Arena& own) {
          return own.TakeMatrix<T>(job.data_grad.wanted() ? padded : 0, dim_);
        })) {}

  // Returns whether there is more to do.
  bool Start() const {
    ParallelFor(row_threads_, directions.rows, [&](Index n, int thread) {
      job_.StartRow(n, factors);
      if (!job_.Counts(n)) return Fill(directions.Rows(n, 1), T{0});
      PutScaled<T>(directions.Row(n), threads_[thread].data.ReadRow(n),
                   job_.Summary(n).inverse_length, dim_);
    });
    return job_.data_grad.wanted() || job_.weight_grad.wanted();
  }

  // Has walk(thread, direction_grads) add sum_j g_j v_j over that thread's classes to a matrix of
  // zeros, and makes the data's gradient of those. They have no rows if that is not wanted.
  template <class Walk>
  void SumOverClasses(const Walk& walk) const {
    Parallel(direction_grads_.size(), [&](int thread) {
      [[maybe_unused]] const FlushDenormals flush;
      Fill(direction_grads_[thread], T{0});
      walk(thread, direction_grads_[thread]);
    });
    if (!job_.data_grad.wanted()) return;
    ParallelFor(row_threads_, batch_, [&](Index n, int thread) { Finish(n, threads_[thread]); });
  }

  // In the order of the rows, so that repeated labels give the same bits on each run.
  void AddTargets(const Matrix<T>& weight, Range centres, const Matrix<T>& weight_grad,
                  int thread) const {
    for (Index n = 0; n < batch_; ++n) {
      const Index first = targets_[n] * job_.options.sub_centers;
      if (first < centres.begin || first >= centres.end) continue;
      const RowSummary& row = job_.Summary(n);
      const Index i = job_.TargetRow(targets_[n], row.target) - centres.begin;
      AddAcross(weight_grad.Row(i), factors.target[n] * row.target.inverse_length, weight.Row(i),
                row.target.inverse_length, threads_[thread].data.ReadRow(n), row.inverse_length,
                row.target.cosine, dim_);
    }
  }

  const RowFactors<T> factors;
  const Matrix<T> directions;

 private:
  struct Windows {
    WideRows<T> data, weight, data_grad;
  };

  void Finish(Index n, const Windows& own) const {
    own.data_grad.Write({n, n + 1}, [&](const Matrix<T>& grad, bool add) {
      if (!job_.Counts(n)) return add ? void() : Fill(grad, T{0});
      T* sum = direction_grads_[0].Row(n);
      for (std::size_t thread = 1; thread < direction_grads_.size(); ++thread) {
        AddScaled(sum, direction_grads_[thread].Row(n), T{1}, dim_);
      }
      const T* direction = directions.Row(n);
      AddScaled(sum, direction, -Dot(sum, direction, dim_), dim_);
      const RowSummary& row = job_.Summary(n);
      if (targets_[n] != kIgnored) {
        AddAcross(sum, factors.target[n], own.data.ReadRow(n), row.inverse_length,
                  own.weight.ReadRow(job_.TargetRow(targets_[n], row.target)),
                  row.target.inverse_length, row.target.cosine, dim_);
      }
      PutScaled<T>(grad.data, sum, row.inverse_length, dim_, add);
    });
  }

  const MarginSoftmaxBackward<cpu, T>& job_;
  const std::vector<Index>& targets_;
  const Index batch_, dim_;
  const int row_threads_;
  const std::vector<Windows> threads_;
  const std::vector<Matrix<T>> direction_grads_;
};

}  // namespace mxop::MXOP_TARGET
