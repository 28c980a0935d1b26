#include "kernel/cuda/axes.h"
#include "kernel/cuda/batch.h"
#include "kernel/cuda/blocked.h"
#include "operator/solve/solve.h"

namespace mxop::cuda {
namespace {

template <class T>
void SolveInTeams(const System<T>& system, const BatchAxes& host_axes, const Device& device) {
  // A step of a substitution has only the right sides to share out, however wide the factors are.
  constexpr Index kWidestThatCounts = 16;
  const Index cols = std::max(std::min(system.second.cols, +kWidestThatCounts), system.k);
  const auto scratch = CarveWorkspace(device, [&](Arena& arena) {
    TeamArena<T> measure;
    SystemScratch<T>(measure, system.m, system.n, system.k);
    return std::pair{Axes(arena, host_axes),
                     TeamPlan<T>(arena, device, ItemCount(host_axes), std::max(system.m, system.n),
                                 cols, measure)};
  });
  const Axes axes = scratch.first;
  axes.Upload(device, host_axes);
  scratch.second.Run(device, [=] __device__(auto team, Index item, TeamArena<T>& arena) {
    SolveStack(TeamAlgebra<decltype(team), T>(), system, Locate(axes, item), 1, {},
               SystemScratch<T>(arena, system.m, system.n, system.k));
  });
}

// Right sides that share their factors are stacked, and the algebra takes a run of such stacks. The
// host walks only what a broadcast leaves beyond those two axes.
template <class T>
void SolveInBlocks(const System<T>& system, BatchAxes axes, const Device& device) {
  const auto scratch_for = [&](Index count) {
    return [&, count](RunArena& arena) {
      return SystemScratch<T>(arena, system.m, system.n, system.k * count);
    };
  };
  const Groups stacks = AlongLongest(axes, LongestRun(scratch_for(1)), SharesLeft);
  const Groups runs = AlongLongest(axes, LongestRun(scratch_for(stacks.size())),
                                   [](const Offsets& strides) { return !SharesLeft(strides); });
  const auto scratch = CarveRun(device, runs.size(), scratch_for(stacks.size()));
  const Index runs_on_axis = runs.size() == 1 ? 1 : axes[0].size;
  for (Index item = 0; item < ItemCount(axes); ++item) {
    SolveStack(DeviceAlgebra<T>{device, runs.SizeAt(item)}, system, Locate(axes, item),
               stacks.SizeAt(item / runs_on_axis), stacks.strides(), scratch, runs.strides());
  }
}

template <class T>
void Run(const SolveSystems<gpu, T>& job, const Device& device) {
  const System<T>& system = job.system;
  const bool is_large =
      IsTooLargeForTeams(std::max(system.m, system.n), std::max(system.second.cols, system.k));
  is_large ? SolveInBlocks(system, *job.axes, device) : SolveInTeams(system, *job.axes, device);
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(SolveSystems)
