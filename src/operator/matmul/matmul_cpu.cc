#include "kernel/cpu/batch.h"
#include "operator/matmul/matmul.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class Algebra>
class Multiplier;

// For dense matrices.
template <class T>
class Multiplier<LaneAlgebra<T>> {
  using Algebra = LaneAlgebra<T>;
  using Lanes = Matrix<Vec<T>>;

 public:
  Multiplier(const ProductPlan<T>& plan, Algebra, Arena& arena)
      : plan_(plan),
        terms_(ItemCount(plan.summed)),
        left_(StagingFor(plan.left, arena)),
        right_(StagingFor(plan.right, arena)),
        target_(StagingFor(plan.target, arena)),
        partial_(TakePartialSum<Vec<T>>(arena, terms_, target_.rows, target_.cols)) {}

  void operator()(Range items) const {
    const LanePlaces<T> places(plan_.kept, items);
    const auto add_term = [&](Index term, const Lanes& into, Update<T> update) {
      const Offsets at = Locate(plan_.summed, term);
      Algebra::Gather(plan_.left.data + at.left, places.left, left_);
      Algebra::Gather(plan_.right.data + at.right, places.right, right_);
      Algebra::Multiply(left_, right_, into, update);
    };
    SumInRuns(terms_, target_, Update<T>{false, plan_.update.factor}, partial_, add_term,
              Algebra::Copy);
    Algebra::Scatter(target_, plan_.target.data, places.target, items.size(), plan_.update.add);
  }

 private:
  // The elements keep their order in memory, and with it their strides.
  static Lanes StagingFor(const Matrix<T>& matrix, Arena& arena) {
    return {Algebra::Staging(arena, matrix.rows, matrix.cols).data, matrix.rows, matrix.cols,
            matrix.row_stride, matrix.col_stride};
  }

  const ProductPlan<T>& plan_;
  const Index terms_;
  const Lanes left_, right_, target_, partial_;
};

template <class T>
class Multiplier<BlockAlgebra<T>> {
 public:
  Multiplier(const ProductPlan<T>& plan, BlockAlgebra<T> algebra, Arena& arena)
      : plan_(plan),
        algebra_(std::move(algebra)),
        looks_ahead_(IsDense(plan) && plan.target.cols > kLargestSmall<T> ? ItemCount(plan.kept)
                                                                          : 0),
        products_(arena, plan) {}

  static bool IsDense(const ProductPlan<T>& plan) {
    return plan.left.IsDense() && plan.right.IsDense() && plan.target.IsDense();
  }

  void operator()(Range item) const {
    if (item.end < looks_ahead_) {
      const Offsets next = Locate(plan_.kept, item.end);
      algebra_.Expect({MemoryOf(plan_.right.Shifted(next.right)),
                       MemoryOf(plan_.left.Shifted(next.left)),
                       MemoryOf(plan_.target.Shifted(next.target))});
    }
    products_.Run(algebra_, item.begin);
  }

 private:
  const ProductPlan<T>& plan_;
  const BlockAlgebra<T> algebra_;
  const Index looks_ahead_;  // Up to this item.
  const ProductByProduct<T> products_;
};

// For one small target with many terms, as in the gradient of a shared operand: each thread sums
// its share of them.
template <class T>
void ShareOutTerms(const ProductPlan<T>& plan, const Device& device, BatchSize size) {
  struct Worker {
    BlockAlgebra<T> algebra;
    ProductByProduct<T> products;
    Matrix<T> sum;
  };
  const Index terms = ItemCount(plan.summed);
  const int threads = ThreadsFor(device.threads, size.Operations() / kLanes<T>, terms);
  const auto workers = CarveWorkspace(device, [&](Arena& arena) {
    return ForEachThread(arena, threads, [&](Arena& own) {
      return Worker{{own, 1, std::max(size.rows, size.cols)},
                    {own, plan},
                    own.TakeMatrix<T>(plan.target.rows, plan.target.cols)};
    });
  });
  Parallel(threads, [&](int thread) {
    const Worker& own = workers[thread];
    const Range share = Share(terms, thread, threads);
    own.products.Sum(own.algebra, 0, share.begin, share.size(), own.sum, {});
  });
  Update<T> update = plan.update;
  for (const Worker& worker : workers) {
    worker.algebra.Copy(worker.sum, plan.target, update);
    update.add = true;
  }
}

template <class T>
void Run(const BatchedProduct<cpu, T>& job, const Device& device) {
  ProductPlan<T> plan = *job.plan;
  const auto stack_in_rows = [&] { return plan.Transpose(), plan.StackInColumns(); };
  const bool stacked = plan.StackInDepth() || plan.StackInColumns() || stack_in_rows();
  if (!stacked) plan.Transpose();

  Index sizes[] = {plan.left.rows, plan.left.cols * plan.in_depth.height(),
                   plan.right.cols * plan.in_columns.height()};
  std::sort(std::begin(sizes), std::end(sizes));
  const Index terms = ItemCount(plan.summed);
  BatchSize size{ItemCount(plan.kept), sizes[1], sizes[2]};
  size.products = 1.0 * terms * (sizes[0] + 8) / (sizes[1] + 8);
  if (size.matrices == 1 && terms > 1 && plan.in_columns.height() == 1 &&
      plan.target.rows * plan.target.cols <= kLargestSharedSum) {
    return ShareOutTerms(plan, device, size);
  }
  const bool fits_lanes = !stacked && Multiplier<BlockAlgebra<T>>::IsDense(plan);
  RunBatch<Multiplier, T>(plan, device, size, fits_lanes ? kProductInLanes : kNeverInLanes);
}

template <class T>
void Run(const Transfer<cpu, T>& job, const Device& device) {
  const int threads = ThreadsFor(device.threads, job.count, job.count);
  job.WithTypes([&, add = job.add](const auto* source, auto* target) {
    ParallelFor(threads, job.count,
                [=](Index i, int) { target[i] = add ? target[i] + source[i] : source[i]; });
  });
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(BatchedProduct)
MXOP_CPU_KERNEL(Transfer)
