// The walk over a weight that is far larger than the batch, in blocks of rows that stay in L2.
#pragma once

#include "kernel/cpu/gemm.h"
#include "kernel/cpu/threads.h"

namespace mxop::MXOP_TARGET {

// At 512 dimensions a block of float32 weights takes 192 KiB.
inline constexpr Index kCentresInBlock = 16 * kTileRows;

// Deals the blocks out to the threads in turn. So they also share evenly any work that only the
// first or the last blocks need.
class ClassBlocks {
 public:
  // Each of the `centres` takes that many vector operations.
  ClassBlocks(Index centres, Index block_size, double operations, const Device& device)
      : centres_(centres),
        size_(block_size),
        threads_(ThreadsFor(device.threads, operations * centres, count())) {}

  int threads() const { return threads_; }
  Index largest() const { return std::min(size_, centres_); }
  Index count() const { return CeilDiv(centres_, size_); }

  // The centres of a block. Past the last one there are none.
  Range operator[](Index block) const {
    return {std::min(block * size_, centres_), std::min((block + 1) * size_, centres_)};
  }

  // Calls body(centres, next) for the blocks of one thread. `next` is the block after, if any.
  template <class Body>
  void ForEach(int thread, const Body& body) const {
    for (Index block = thread; block < count(); block += threads_) {
      body((*this)[block], (*this)[block + threads_]);
    }
  }

 private:
  Index centres_, size_;
  int threads_;
};

}  // namespace mxop::MXOP_TARGET
