// What the plugin asks of MXNet and borrows from it: features, threads and streams.
#pragma once

#include <mxnet/base.h>

#include <cstddef>
#include <string>

namespace mxop {

// Such as "1.9".
std::string HostRelease();

// As in mx.runtime.Features.
bool HostHasFeature(const char* name);

// Whether this thread is recording, or in autograd's training mode.
bool AutogradIsOn();

void* CudaStreamOf(const mxnet::RunContext& context);

// The number of threads that MXNet's own operators would use on this thread.
int HostThreadCount();

// MXNet's CPU allocator has no pool, so a large array often arrives as untouched pages. Faulting
// them in 2 MiB at a time is about four times as fast as 4 KiB at a time.
void AdviseHugePages(void* memory, std::size_t bytes);

}  // namespace mxop
