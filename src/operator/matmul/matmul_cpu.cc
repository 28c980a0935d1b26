#include "kernel/cpu/batch.h"
#include "operator/matmul/matmul.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class Algebra>
class Multiplier {
  using T = typename Algebra::Scalar;

 public:
  Multiplier(const ProductPlan<T>& plan, Algebra algebra, Arena& arena)
      : plan_(plan), algebra_(std::move(algebra)), products_(arena, plan) {}

  void operator()(Range item) const {
    const bool dense = plan_.left.IsDense() && plan_.right.IsDense() && plan_.target.IsDense();
    if (dense && plan_.repeated.size() == 1 && item.end < ItemCount(plan_.kept)) {
      const Offsets next = Locate(plan_.kept, item.end);
      algebra_.Expect({MemoryOf(plan_.right.Shifted(next.right)),
                       MemoryOf(plan_.left.Shifted(next.left)),
                       MemoryOf(plan_.target.Shifted(next.target))});
    }
    products_.Run(algebra_, item.begin);
  }

 private:
  const ProductPlan<T>& plan_;
  const Algebra algebra_;
  const Products<T> products_;
};

// For one small target with many terms, as in the gradient of a shared operand: each thread sums
// its share of them.
template <class T>
void ShareOutTerms(const ProductPlan<T>& plan, const Device& device, BatchSize size) {
  struct Worker {
    BlockAlgebra<T> algebra;
    Products<T> products;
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
    own.products.Sum(own.algebra, 0, share.begin, share.end, own.sum, {});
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
  bool stacked = plan.StackInDepth() || plan.StackInColumns();
  if (!stacked) {  // A shared right operand is the left one of the transposed product.
    ProductPlan<T> transposed = plan;
    transposed.Transpose();
    stacked = transposed.StackInColumns();
    if (stacked) plan = transposed;
  }
  const Index m = plan.left.rows, k = plan.left.cols, n = plan.right.cols;
  const Index terms = ItemCount(plan.summed);
  if (!stacked && !plan.kept.empty() && terms <= Products<T>::kLongestRun) {
    plan.repeated = {plan.kept, 0, std::max<Index>(1, kElementsInRepeat / (m * k + k * n + m * n))};
  }

  Index sizes[] = {m, k * plan.in_depth.size(), n * plan.in_columns.size()};
  std::sort(std::begin(sizes), std::end(sizes));
  BatchSize size{ItemCount(plan.kept), sizes[1], sizes[2]};
  size.products = 1.0 * terms * plan.repeated.size() * (sizes[0] + 8) / (sizes[1] + 8);
  // A small product costs about a vector for each row.
  size.products *= std::max(1.0, 0.5 * kLanes<T> / size.cols);
  if (size.matrices == 1 && terms > 1 && plan.in_columns.size() * plan.repeated.size() == 1 &&
      m * n <= kLargestSharedSum) {
    return ShareOutTerms(plan, device, size);
  }
  RunBatchWith<Multiplier, BlockAlgebra<T>>(plan, device, size, kCollectNothing);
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
