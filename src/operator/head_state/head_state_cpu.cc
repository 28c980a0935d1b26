#include <cstring>

#include "kernel/cpu/target.h"
#include "operator/head_state/head_state.h"

namespace mxop::MXOP_TARGET {
namespace {

template <class Job>
void Run(const Job& job, const Device&) {
  for (Index i = 0, count = ElementCount(job.output.tensor); i < count; ++i) job.Put(i);
}

template <class T>
void Run(const CopyOutput<cpu, T>& job, const Device&) {
  std::memcpy(job.target(), job.source(), job.bytes());
}

}  // namespace
}  // namespace mxop::MXOP_TARGET

MXOP_CPU_KERNEL(Follow)
MXOP_CPU_KERNEL(InTraining)
MXOP_CPU_KERNEL(CopyOutput)
