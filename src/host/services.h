// What the plugin asks of MXNet and borrows from it: features, threads, streams and scratch memory.
#pragma once

#include <mxnet/resource.h>

#include <cstddef>

namespace mxop {

// As in mx.runtime.Features.
bool HostHasFeature(const char* name);

// Whether this thread is recording, or in autograd's training mode.
bool AutogradIsOn();

void* CudaStreamOf(const mxnet::RunContext& context);

// Whether CPU arrays go to the CUDA kernels. Only a test build on the emulator can say yes.
bool EmulatesGpu();

// The number of threads that MXNet's own operators would use on this thread.
int HostThreadCount();

// MXNet's CPU allocator has no pool, so a large array often arrives as untouched pages. Faulting
// them in 2 MiB at a time is about four times as fast as 4 KiB at a time.
void AdviseHugePages(void* memory, std::size_t bytes);

// The temporary space that MXNet reserves for one execution of an operator.
class HostWorkspace {
 public:
  // `resource` is null for a pass that never asks for memory.
  HostWorkspace(const mxnet::Resource* resource, bool on_gpu)
      : resource_(resource), on_gpu_(on_gpu) {}
  ~HostWorkspace() { Release(); }
  HostWorkspace(const HostWorkspace&) = delete;
  HostWorkspace& operator=(const HostWorkspace&) = delete;

  void* operator()(std::size_t bytes);

 private:
  void* Allocate(std::size_t bytes) const;
  void Release();

  const mxnet::Resource* resource_;
  const bool on_gpu_;
  void* memory_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace mxop
