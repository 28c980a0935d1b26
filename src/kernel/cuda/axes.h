// Batch axes in the device's memory.
#pragma once

#include "kernel/broadcast.h"
#include "kernel/cuda/runtime.h"

namespace mxop::cuda {

class Axes {
 public:
  Axes(Arena& arena, const BatchAxes& axes)
      : axes_(arena.Take<BatchAxis>(axes.size())), count_(axes.size()), items_(ItemCount(axes)) {}

  // A copy from pageable memory has been read by the time the call returns.
  void Upload(const Device& device, const BatchAxes& axes) const {
    if (count_ == 0) return;
    Check(cudaMemcpyAsync(axes_, axes.data(), count_ * sizeof(BatchAxis), cudaMemcpyHostToDevice,
                          StreamOf(device)),
          "sending the batch's axes");
  }

  MXOP_SHARED Index items() const { return items_; }
  MXOP_SHARED const BatchAxis* begin() const { return axes_; }
  MXOP_SHARED const BatchAxis* end() const { return axes_ + count_; }

 private:
  BatchAxis* axes_;
  Index count_, items_;
};

}  // namespace mxop::cuda
