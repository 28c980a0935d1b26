#include "kernel/cpu/batch.h"
#include "kernel/cpu/rows.h"
#include "operator/matmul/small_cpu.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class Algebra>
class Multiplier;

// For one type, one kept axis and no summed one.
template <class T>
class Multiplier<LaneAlgebra<T>> {
  using Algebra = LaneAlgebra<T>;

 public:
  Multiplier(const ProductPlan& plan, Algebra, Arena& arena)
      : plan_(plan),
        left_(StagingFor(plan.left, arena)),
        right_(StagingFor(plan.right, arena)),
        target_(StagingFor(plan.target, arena)) {}

  static bool Handles(const ProductPlan& plan) {
    return !plan.MixesTypes() && plan.kept.size() == 1 && plan.summed.empty();
  }

  void operator()(Range items) const {
    const Offsets strides = plan_.kept[0].strides;
    const auto first = [&](const Operand& operand, Index stride) {
      return operand.At<T>(items.begin * stride).data;
    };
    Algebra::Gather(first(plan_.left, strides.left), strides.left, items.size(), left_);
    Algebra::Gather(first(plan_.right, strides.right), strides.right, items.size(), right_);
    Algebra::Multiply(left_, right_, target_);
    Algebra::Scatter(target_, first(plan_.target, strides.target), strides.target, items.size(),
                     plan_.add);
  }

 private:
  // The elements keep their order in memory, and with it their strides.
  static Matrix<Vec<T>> StagingFor(const Operand& operand, Arena& arena) {
    return {Algebra::Staging(arena, operand.rows, operand.cols).data, operand.rows, operand.cols,
            operand.row_stride, operand.col_stride};
  }

  const ProductPlan& plan_;
  const Matrix<Vec<T>> left_, right_, target_;
};

template <class T>
class Multiplier<BlockAlgebra<T>> {
 public:
  Multiplier(const ProductPlan& plan, BlockAlgebra<T> algebra, Arena& arena)
      : plan_(plan),
        algebra_(std::move(algebra)),
        items_(ItemCount(plan.kept)),
        buffers_(arena, plan) {}

  void operator()(Range item) const {
    if (!plan_.MixesTypes() && item.end < items_) {
      const Offsets next = Locate(plan_.kept, item.end);
      algebra_.Expect({MemoryOf(plan_.right.At<T>(next.right)),
                       MemoryOf(plan_.left.At<T>(next.left)),
                       MemoryOf(plan_.target.At<T>(next.target))});
    }
    // Both are contiguous and have one layout.
    const auto convert = [](const auto& from, const auto& to, auto update) {
      for (Index i = 0; i < to.rows * to.cols; ++i)
        to.data[i] = update.Apply(from.data[i], to.data[i]);
    };
    SumProducts(plan_, Locate(plan_.kept, item.begin), buffers_, convert,
                [&](const auto&... arguments) { algebra_.Multiply(arguments...); });
  }

 private:
  const ProductPlan& plan_;
  const BlockAlgebra<T> algebra_;
  const Index items_;
  const ProductBuffers<T> buffers_;
};

template <class T>
void Run(const BatchedProduct<cpu, T>& job, const Device& device) {
  constexpr Index kLargestInLanes = sizeof(T) == 4 ? 15 : 11;  // Where the two meet, on AVX2.
  const ProductPlan& plan = *job.plan;
  Index sizes[] = {plan.left.rows, plan.left.cols, plan.right.cols};
  std::sort(std::begin(sizes), std::end(sizes));
  BatchSize size{ItemCount(plan.kept), sizes[1], sizes[2]};
  size.products = 1.0 * ItemCount(plan.summed) * (sizes[0] + 8) / (sizes[1] + 8);
  const bool lanes = Multiplier<LaneAlgebra<T>>::Handles(plan);
  // Scalars are faster than a vector that holds only one of their products.
  if (lanes && ProductsInOneVector<T>(plan) > (sizes[2] <= kLargestInScalars ? 1 : 0)) {
    return MultiplyInOneVector<T>(WithRowMajorTarget(plan), device);
  }
  if (lanes && sizes[2] <= kLargestInScalars) {
    return MultiplyInScalars<T>(WithRowMajorTarget(plan), device);
  }
  if (lanes && IsTransform(WithRowMajorTarget(plan))) {
    return MultiplyAsTransforms<T>(WithRowMajorTarget(plan), device);
  }
  if (lanes && sizes[2] <= kLargestSmall<T> && !PreferLanes<T>(size, kLargestInLanes)) {
    return MultiplyInRows<T>(WithRowMajorTarget(plan), device);
  }
  RunBatch<Multiplier, T>(plan, device, size, lanes ? kLargestInLanes : -1);
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(BatchedProduct)
