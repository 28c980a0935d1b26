#include "kernel/cuda/axes.h"
#include "kernel/cuda/batch.h"
#include "operator/solve/solve.h"

namespace mxop::cuda {
namespace {

template <class T>
void SolveInTeams(const System<T>& system, const BatchAxes& host_axes, const Device& device) {
  const auto scratch = CarveWorkspace(device, [&](Arena& arena) {
    TeamArena<T> measure;
    SystemScratch<T>(measure, system.m, system.n, system.k);
    return std::pair{Axes(arena, host_axes),
                     TeamPlan<T>(arena, ItemCount(host_axes), std::max(system.m, system.n),
                                 std::max(system.second.cols, system.k), measure)};
  });
  const Axes axes = scratch.first;
  axes.Upload(device, host_axes);
  scratch.second.Run(device, [=] __device__(auto team, Index item, TeamArena<T>& arena) {
    SolveStack(TeamAlgebra<decltype(team), T>(), system, Locate(axes, item), 1, {},
               SystemScratch<T>(arena, system.m, system.n, system.k));
  });
}

template <class T>
void Run(const SolveSystems<gpu, T>& job, const Device& device) {
  const System<T>& system = job.system;
  if (!PreferWholeDevice(ItemCount(*job.axes), std::max(system.m, system.n),
                         std::max(system.second.cols, system.k))) {
    return SolveInTeams(system, *job.axes, device);
  }
  BatchAxes axes = *job.axes;
  const Groups stacks = StackRightSides(system, axes);
  const auto scratch = CarveWorkspace(device, [&](Arena& arena) {
    return SystemScratch<T>(arena, system.m, system.n, system.k * stacks.size());
  });
  for (Index item = 0; item < ItemCount(axes); ++item) {
    SolveStack(DeviceAlgebra<T>{device}, system, Locate(axes, item), stacks.SizeAt(item),
               stacks.strides(), scratch);
  }
}

template <class T>
void Run(const MarkRankDeficient<gpu, T>& job, const Device& device) {
  const FirstIndex marked = CarveWorkspace(device, [](Arena& arena) { return FirstIndex(arena); });
  marked.Reset(device);
  ForEach<Thread>(device, job.r.size(0), [=] __device__(Thread, Index item) {
    if (job.Mark(item)) marked.Report(item);
  });
  *job.first_marked = marked.Read(device);
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(SolveSystems)
MXOP_CUDA_KERNEL(MarkRankDeficient)
