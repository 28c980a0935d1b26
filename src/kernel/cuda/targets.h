// Labels as class indices on the device, their check, and the rows of each class in a fixed order.
#pragma once

#include "kernel/cuda/launch.h"
#include "kernel/labels.h"

namespace mxop::cuda {

// The one wait of a training step, at the end of the forward pass. Until then, and in the backward
// pass, the kernels skip a row with a bad label, so that they stay within their arrays.
class LabelCheck {
 public:
  struct Finding {
    Index row;  // -1 if there is none: all ones, as in a FirstIndex.
    double label;
  };

  explicit LabelCheck(Arena& arena) : finding_(arena.Take<Finding>(1)) {}

  // Calls fail(label, row) for the first row for which is_bad(label) holds, if there is one.
  template <class IsBad, class FailWith>
  void Run(const Device& device, const Labels& labels, Index batch, IsBad is_bad,
           FailWith fail) const {
    Find(device, labels, batch, is_bad);
    const Finding found = Fetch(device, finding_);
    if (found.row >= 0) fail(found.label, found.row);
  }

  // Public only because nvcc wants that of a function with a device lambda.
  template <class IsBad>
  void Find(const Device& device, const Labels& labels, Index batch, IsBad is_bad) const {
    Finding* const finding = finding_;
    ForEach<Block>(device, 1, [=] __device__(Block block, Index) {
      Index row = kNoIndex;
      Spread(block, 0, batch, [&](Index n) { row = n < row && is_bad(labels[n]) ? n : row; });
      row = Min(block, row);
      if (block.rank() == 0)
        *finding = row == kNoIndex ? Finding{-1, 0} : Finding{row, labels[row]};
    });
  }

 private:
  Finding* finding_;
};

class Targets {
 public:
  // Rows can be grouped by the first `classes` classes: all of them, or none.
  Targets(Arena& arena, Index rows, Index classes)
      : rows_(rows),
        classes_(classes),
        targets_(arena.Take<int>(rows)),
        counts_(arena.Take<int>(2 * classes)) {}

  void Reset(const Device& device) const { SetBytes(device, counts_, 2 * classes_, 0); }

  // After Reset, once for each row. `target` may be kIgnored.
  __device__ void Note(Index row, Index target) const {
    targets_[row] = static_cast<int>(target);
    if (target == kIgnored || classes_ == 0) return;
    // For each class: how many rows it has, and how far its first one is from the end.
    atomicAdd(&counts_[2 * target], 1);
    atomicMax(&counts_[2 * target + 1], static_cast<int>(rows_ - row));
  }

  __device__ Index operator[](Index row) const { return targets_[row]; }
  __device__ const int* data() const { return targets_; }

  __device__ bool HasRows(Index target) const { return counts_[2 * target] != 0; }
  __device__ Index FirstRow(Index target) const { return rows_ - counts_[2 * target + 1]; }

  // Calls body(row) for a class's rows, in order. So a warp can add to that class's gradient
  // without atomics, and always with the same bits. The search reads 32 labels at a time.
  template <class Body>
  __device__ void ForEachRowOf(Warp warp, Index target, Body body) const {
    int left = counts_[2 * target];
    for (Index start = FirstRow(target); left > 0; start += Warp::kSize) {
      const Index own = start + warp.rank();
      unsigned found = __ballot_sync(kAllLanes, own < rows_ && targets_[own] == target);
      for (; found != 0; found &= found - 1, --left) body(start + __ffs(found) - 1);
    }
  }

 private:
  Index rows_, classes_;
  int* targets_;
  int* counts_;
};

}  // namespace mxop::cuda
