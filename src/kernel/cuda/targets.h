// Labels as checked class indices on the device, and the rows of each class in a fixed order.
#pragma once

#include "kernel/cuda/launch.h"
#include "kernel/labels.h"

namespace mxop::cuda {

class Targets {
 public:
  // The label `first_class` is class 0.
  Targets(Arena& arena, Index batch, Index classes, Index first_class = 0)
      : batch_(batch),
        classes_(classes),
        first_class_(first_class),
        targets_(arena.Take<int>(batch)),
        counts_(arena.Take<int>(2 * classes)),
        first_bad_(arena),
        bad_label_(arena.Take<double>(1)) {}

  // Skips the rows for which skip(row, label) holds. A bad label is noted and skipped too, so that
  // the kernels that follow stay within their arrays.
  template <class Skip>
  void Read(const Device& device, const Labels& labels, Skip skip) const {
    first_bad_.Reset(device);
    const Targets self = *this;
    ForEach<Thread>(device, batch_,
                    [=] __device__(Thread, Index row) { self.ReadRow(labels, row, skip); });
  }

  // Waits for the stream, and calls fail(label, row) for the first bad label, if there was one.
  template <class FailWith>
  void RequireValid(const Device& device, const Labels& labels, FailWith fail) const {
    const Index row = first_bad_.Read(device);
    if (row != kNoIndex) fail(FetchLabel(device, labels, row), row);
  }

  // The row's class, or kIgnored.
  __device__ Index operator[](Index row) const { return targets_[row]; }

  void GroupByClass(const Device& device) const {
    SetBytes(device, counts_, 2 * classes_, 0);
    const Targets self = *this;
    ForEach<Thread>(device, batch_, [=] __device__(Thread, Index row) { self.CountRow(row); });
  }

  // After GroupByClass, calls body(warp, row) for each row that has a class. One warp gets all rows
  // of a class, in order, so it can add to that class's gradient without atomics and always with
  // the same bits.
  template <class Body>
  void ForEachRowByClass(const Device& device, Body body) const {
    const Targets self = *this;
    ForEach<Warp>(device, batch_,
                  [=] __device__(Warp warp, Index row) { self.VisitClass(warp, row, body); });
  }

  // The rest is public only because nvcc's device lambdas cannot reach private members.

  double FetchLabel(const Device& device, const Labels& labels, Index row) const {
    double* value = bad_label_;
    ForEach<Thread>(device, 1, [=] __device__(Thread, Index) { *value = labels[row]; });
    return Fetch(device, value);
  }

  template <class Skip>
  __device__ void ReadRow(const Labels& labels, Index row, Skip skip) const {
    const double label = labels[row] - first_class_;
    const bool skipped = skip(row, labels[row]), valid = IsClass(label, classes_);
    if (!skipped && !valid) first_bad_.Report(row);
    targets_[row] = static_cast<int>(!skipped && valid ? label : kIgnored);
  }

  // For each class: how many rows it has, and how far its first one is from the batch's end.
  __device__ void CountRow(Index row) const {
    if (targets_[row] == kIgnored) return;
    atomicAdd(&counts_[2 * Index{targets_[row]}], 1);
    atomicMax(&counts_[2 * Index{targets_[row]} + 1], static_cast<int>(batch_ - row));
  }

  // Only a class with several rows costs a search, which reads 32 labels at a time.
  template <class Body>
  __device__ void VisitClass(Warp warp, Index first_row, Body body) const {
    const Index target = targets_[first_row];
    if (target == kIgnored || counts_[2 * target + 1] != batch_ - first_row) return;
    int left = counts_[2 * target];
    for (Index start = first_row; left > 0; start += Warp::kSize) {
      const Index own = start + warp.rank();
      unsigned found = __ballot_sync(kAllLanes, own < batch_ && targets_[own] == target);
      for (; found != 0; found &= found - 1, --left) body(warp, start + __ffs(found) - 1);
    }
  }

 private:
  Index batch_, classes_, first_class_;
  int* targets_;
  int* counts_;
  FirstIndex first_bad_;
  double* bad_label_;
};

}  // namespace mxop::cuda
