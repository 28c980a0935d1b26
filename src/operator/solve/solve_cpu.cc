#include "kernel/cpu/batch.h"
#include "operator/solve/solve.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class T>
struct Plan {
  System<T> system;
  BatchAxes axes;
  Groups stacks;
};

template <class Algebra>
class Solver;

template <class T>
class Solver<LaneAlgebra<T>> {
  using Algebra = LaneAlgebra<T>;
  using Lanes = Matrix<Vec<T>>;

 public:
  Solver(const Plan<T>& plan, Algebra, Arena& arena)
      : axes_(plan.axes),
        system_(plan.system),
        first_(Algebra::Staging(arena, system_.first.rows, system_.first.cols)),
        second_(Algebra::Staging(arena, system_.second.rows, system_.second.cols)),
        b_to_u_(Algebra::Staging(arena, system_.m, system_.k)),
        c_to_x_(Algebra::Staging(arena, system_.n, system_.k)),
        work_(Algebra::Staging(arena, std::min(system_.m, system_.n), system_.k)) {}

  void operator()(Range items) const {
    const LanePlaces<T> places(axes_, items);
    const auto in_elements = [](LaneOffsets<T> offsets, const Lanes& staging) {
      for (Index& offset : offsets) offset *= staging.rows * staging.cols;
      return offsets;
    };
    const auto read = [&](const T* batch, const LaneOffsets<T>& at, const Lanes& staging) {
      if (batch != nullptr) Algebra::Gather(batch, in_elements(at, staging), staging);
    };
    const auto write = [&](T* batch, const Lanes& staging, bool add) {
      if (batch == nullptr) return;
      Algebra::Scatter(staging, batch, in_elements(places.target, staging), items.size(), add);
    };
    read(system_.first.data, places.left, first_);
    read(system_.second.data, places.left, second_);
    read(system_.b, places.right, b_to_u_);
    read(system_.c, places.right, c_to_x_);
    SolveInPlace(Algebra(), system_, first_, second_, b_to_u_, c_to_x_, work_);
    write(system_.u, b_to_u_, system_.adds_to_u);
    write(system_.x, c_to_x_, system_.adds_to_x);
  }

 private:
  const BatchAxes& axes_;
  const System<T>& system_;
  const Lanes first_, second_, b_to_u_, c_to_x_, work_;
};

template <class T>
class Solver<BlockAlgebra<T>> {
 public:
  Solver(const Plan<T>& plan, BlockAlgebra<T> algebra, Arena& arena)
      : plan_(plan),
        algebra_(std::move(algebra)),
        scratch_(arena, plan.system.m, plan.system.n, plan.system.k * plan.stacks.size()) {}

  void operator()(Range item) const {
    SolveStack(algebra_, plan_.system, Locate(plan_.axes, item.begin),
               plan_.stacks.SizeAt(item.begin), plan_.stacks.strides(), scratch_);
  }

 private:
  const Plan<T>& plan_;
  const BlockAlgebra<T> algebra_;
  const SystemScratch<T> scratch_;
};

template <class T>
void Run(const SolveSystems<cpu, T>& job, const Device& device) {
  Plan<T> plan{job.system, *job.axes, {}};
  // The right sides are copied in any case, so that stacking them costs nothing more.
  const Index copied = job.system.m + job.system.n;
  plan.stacks = FindStacks(plan.axes, job.system.k, copied, job.system.k * copied, SharesLeft);
  const auto [shorter, longer] = std::minmax(job.system.m, job.system.n);
  const Index cols = job.system.k * plan.stacks.size();
  BatchSize size{ItemCount(plan.axes), longer, std::max(shorter, cols)};
  size.products = (std::min(shorter, cols) + 8.0) / (std::min(size.rows, size.cols) + 8);
  size.products *= 2;  // Two triangles, or Q twice.
  RunBatch<Solver, T>(plan, device, size, plan.stacks.size() > 1 ? kNeverInLanes : kSolveInLanes);
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(SolveSystems)
