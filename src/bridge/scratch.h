// The kernels' scratch memory.
//
// MXNet's temporary space would not do. It is shared, and the engine counts it among an operator's
// results: after an error of ours, its later users would be skipped, however unrelated they are.
#pragma once

#include <mxnet/base.h>

#include <cstddef>

namespace mxop {

// One pass's use of a block that its thread keeps for its device. The block only grows.
//
// A thread runs one pass at a time. On a GPU, it either has a stream of its own or waits for the
// stream before it takes other work. So the block needs no lock, and no place in the engine.
class HostScratch {
 public:
  enum Use { kWorkspace, kTemporaries };  // Each has a block.

  HostScratch(mxnet::Context device, Use use) : device_(device), use_(use) {}
  ~HostScratch() { Release(); }
  HostScratch(const HostScratch&) = delete;
  HostScratch& operator=(const HostScratch&) = delete;

  // As Device::workspace.
  void* operator()(std::size_t bytes);

 private:
  void Release();

  const mxnet::Context device_;
  const Use use_;
  void* memory_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace mxop
