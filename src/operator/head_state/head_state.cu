#include "kernel/cuda/launch.h"
#include "operator/head_state/head_state.h"

namespace mxop::cuda {
namespace {

template <class Job>
void Run(const Job& job, const Device& device) {
  ForEach<Thread>(device, ElementCount(job.output.tensor),
                  [=] __device__(Thread, Index i) { job.Put(i); });
}

template <class T>
void Run(const CopyOutput<gpu, T>& job, const Device& device) {
  const cudaMemcpyKind kind = job.to_host ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice;
  Check(cudaMemcpyAsync(job.target(), job.source(), job.bytes(), kind, StreamOf(device)),
        "copying an output");
  Check(cudaStreamSynchronize(StreamOf(device)), "running a kernel");
}

}  // namespace
}  // namespace mxop::cuda

MXOP_CUDA_KERNEL(Follow)
MXOP_CUDA_KERNEL(InTraining)
MXOP_CUDA_KERNEL(CopyOutput)
