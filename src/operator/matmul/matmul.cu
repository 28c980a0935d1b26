#include "kernel/cuda/gemm.h"
#include "kernel/cuda/launch.h"
#include "operator/matmul/matmul.h"

namespace mxop::cuda {
namespace {

// Batch axes in the device's memory.
class Axes {
 public:
  Axes(Arena& arena, const std::vector<BatchAxis>& axes)
      : axes_(arena.Take<BatchAxis>(axes.size())), count_(axes.size()), items_(ItemCount(axes)) {}

  // A copy from pageable memory has been read by the time the call returns.
  void Upload(const Device& device, const std::vector<BatchAxis>& axes) const {
    if (count_ == 0) return;
    Check(cudaMemcpyAsync(axes_, axes.data(), count_ * sizeof(BatchAxis), cudaMemcpyHostToDevice,
                          StreamOf(device)),
          "sending the batch's axes");
  }

  MXOP_SHARED Index items() const { return items_; }
  MXOP_SHARED const BatchAxis* begin() const { return axes_; }
  MXOP_SHARED const BatchAxis* end() const { return axes_ + count_; }

 private:
  BatchAxis* axes_;
  Index count_, items_;
};

template <class T>
__device__ T ElementOf(const Operand& operand, Index offset, Index row, Index col) {
  return operand.type == DType::kFloat32 ? operand.At<float>(offset)(row, col)
                                         : static_cast<T>(operand.At<double>(offset)(row, col));
}

// A team for each element of the target: any batch axes and any types, in one launch.
template <class Team, class T>
void MultiplyDirectly(const ProductPlan& plan, const Device& device) {
  const Operand left = plan.left, right = plan.right, target = plan.target;
  const auto axes = CarveWorkspace(device, [&](Arena& arena) {
    return std::pair{Axes(arena, plan.kept), Axes(arena, plan.summed)};
  });
  const Axes kept = axes.first, summed = axes.second;
  kept.Upload(device, plan.kept);
  summed.Upload(device, plan.summed);
  const auto update = Update<T>::AddIf(plan.add);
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
        sum += ElementOf<T>(left, at.left, row, k) * ElementOf<T>(right, at.right, k, col);
      }
      total += sum;
    });
    total = Sum(team, total);
    if (team.rank() != 0) return;
    const auto put = [&](auto& element) { element = update.Apply(static_cast<T>(total), element); };
    target.type == DType::kFloat32 ? put(target.At<float>(start.target)(row, col))
                                   : put(target.At<double>(start.target)(row, col));
  });
}

// cuBLAS takes `repeat`, the fastest kept axis. The host walks the others.
template <class T>
void MultiplyWithBlas(const ProductPlan& plan, Repeat repeat, const Device& device) {
  const auto buffers = CarveWorkspace(
      device, [&](Arena& arena) { return ProductBuffers<T>(arena, plan, repeat.count == 1); });
  for (Index item = 0; item < ItemCount(plan.kept); item += repeat.count) {
    SumProducts(
        plan, Locate(plan.kept, item), buffers,
        [&](const auto&... arguments) { Copy(device, arguments...); },
        [&](const auto&... arguments) { Gemm(device, arguments..., repeat); });
  }
}

template <class T>
void Run(const BatchedProduct<gpu, T>& job, const Device& device) {
  // cuBLAS pads a matrix to its tiles, and a call costs about as much as this many multiply-adds.
  constexpr double kSmallestForTiles = 8 * 8 * 8, kWorthACall = 1 << 17;
  const ProductPlan& plan = *job.plan;
  Repeat repeat;
  if (!plan.kept.empty() && !plan.MixesTypes()) {
    const BatchAxis axis = plan.kept.front();
    repeat = {axis.size, axis.strides.left, axis.strides.right, axis.strides.target};
  }
  const double volume = 1.0 * plan.left.rows * plan.left.cols * plan.right.cols;
  if (volume > kSmallestForTiles && volume * repeat.count >= kWorthACall) {
    return MultiplyWithBlas<T>(plan, repeat, device);
  }
  // A few elements with long sums, as in the gradient of a broadcast operand, get a block each.
  constexpr Index kLongSum = 4096, kEnoughThreads = 1 << 16;
  const bool long_sums = ItemCount(plan.summed) * plan.left.cols >= kLongSum;
  const bool few = ItemCount(plan.kept) * plan.target.rows * plan.target.cols < kEnoughThreads;
  long_sums&& few ? MultiplyDirectly<Block, T>(plan, device)
                  : MultiplyDirectly<Thread, T>(plan, device);
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(BatchedProduct)
