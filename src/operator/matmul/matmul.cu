#include "kernel/cuda/axes.h"
#include "kernel/cuda/blocked.h"
#include "operator/matmul/matmul.h"

namespace mxop::cuda {
namespace {

// A team for each element of the target: any batch axes in one launch.
template <class Team, class T>
void MultiplyDirectly(const ProductPlan<T>& plan, const Device& device) {
  const Matrix<T> left = plan.left, right = plan.right, target = plan.target;
  const auto axes = CarveWorkspace(device, [&](Arena& arena) {
    return std::pair{Axes(arena, plan.kept), Axes(arena, plan.summed)};
  });
  const Axes kept = axes.first, summed = axes.second;
  kept.Upload(device, plan.kept);
  summed.Upload(device, plan.summed);
  const Update<T> update = plan.update;
  const Index elements = kept.items() * target.rows * target.cols;
  ForEach<Team>(device, elements, [=] __device__(Team team, Index i) {
    // Members share out the sum in chunks, which also keeps its rounding error small.
    constexpr Index kChunk = 64;
    const Index col = i % target.cols, row = i / target.cols % target.rows;
    const Offsets start = Locate(kept, i / target.cols / target.rows);
    const Index chunks = CeilDiv(left.cols, kChunk);
    double total = 0;
    Spread(team, 0, summed.items() * chunks, [&](Index piece) {
      const Offsets at = Locate(summed, piece / chunks, start);
      const Index first = piece % chunks * kChunk, end = std::min(left.cols, first + kChunk);
      T sum = 0;
      for (Index k = first; k < end; ++k) {
        sum += left.Shifted(at.left)(row, k) * right.Shifted(at.right)(k, col);
      }
      total += sum;
    });
    total = Sum(team, total);
    if (team.rank() != 0) return;
    T& element = target.Shifted(start.target)(row, col);
    element = update.Apply(static_cast<T>(total), element);
  });
}

// Makes the longest summed axis part of one product's depth, unless a product for each term takes
// fewer calls.
template <class T>
void StackWholeAxis(ProductPlan<T>& plan) {
  constexpr Index kCallsForAStack = 3;  // A copy of each operand, and the product.
  if (ItemCount(plan.summed) < kCallsForAStack) return;
  const Matrix<T> left = plan.left, right = plan.right.Transposed();
  const Index most = LongestRun(
      [&](RunArena& arena) { return arena.Take<T>((left.rows + right.rows) * left.cols); });
  plan.in_depth = AlongLongest(plan.summed, most, [](const Offsets&) { return true; });
}

template <class T>
void Run(const BatchedProduct<gpu, T>& job, const Device& device) {
  const ProductPlan<T>& plan = *job.plan;
  // cuBLAS takes the fastest kept axis, or else stacks of terms. The host walks the rest.
  ProductPlan<T> calls = plan;
  if (plan.kept.empty()) {
    StackWholeAxis(calls);
  } else {
    calls.repeated = {calls.kept, 0, plan.kept[0].size};
  }
  const double volume = 1.0 * plan.left.rows * plan.left.cols * plan.right.cols;
  if (std::cbrt(volume) > kLargestWithoutBlas &&
      volume * calls.repeated.size() * calls.in_depth.size() >= kWorthABlasCall) {
    const auto products =
        CarveWorkspace(device, [&](Arena& arena) { return Products<T>(arena, calls); });
    for (Index item = 0; item < ItemCount(calls.kept); ++item)
      products.Run(DeviceAlgebra<T>{device}, item);
    return;
  }
  // A few elements with long sums, as in the gradient of a broadcast operand, get a block each.
  constexpr Index kLongSum = 4096, kEnoughThreads = 1 << 16;
  const bool long_sums = ItemCount(plan.summed) * plan.left.cols >= kLongSum;
  const bool few = ItemCount(plan.kept) * plan.target.rows * plan.target.cols < kEnoughThreads;
  long_sums&& few ? MultiplyDirectly<Block, T>(plan, device)
                  : MultiplyDirectly<Thread, T>(plan, device);
}

template <class From, class To>
void CopyElements(const From* source, To* target, Index count, bool add, const Device& device) {
  ForEach<Thread>(device, count, [=] __device__(Thread, Index i) {
    target[i] = add ? target[i] + source[i] : source[i];
  });
}

template <class T>
void Run(const Transfer<gpu, T>& job, const Device& device) {
  job.WithTypes([&](auto* source, auto* target) {
    CopyElements(source, target, job.count, job.add, device);
  });
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(BatchedProduct)
MXOP_CUDA_KERNEL(Transfer)
