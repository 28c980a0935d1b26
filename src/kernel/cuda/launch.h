// Kernel launches. Every kernel is a loop of teams over items, so no count is too large for a grid.
#pragma once

#include <algorithm>

#include "kernel/cuda/team.h"

namespace mxop::cuda {

// Far more than any GPU runs at once, and within the limit of every grid.
inline constexpr Index kMostBlocks = 65535;

template <class Team, class Body>
__global__ void __launch_bounds__(Block::kSize) TeamLoop(Index items, Body body) {
  const Index teams_in_block = blockDim.x / Team::kSize;
  const Index first = blockIdx.x * teams_in_block + threadIdx.x / Team::kSize;
  for (Index item = first; item < items; item += gridDim.x * teams_in_block) body(Team(), item);
}

// What a block may have beyond kReduceBytes: 48 KiB on a Pascal, and 163 on an A100.
inline Index MostSharedBytes(const Device& device) {
  return Attribute(device, cudaDevAttrMaxSharedMemoryPerBlockOptin) - kReduceBytes;
}

struct Grid {
  Index teams_in_block;
  Index most_blocks = kMostBlocks;
  Index shared_bytes = 0;  // Beyond kReduceBytes.
};

// Calls body(team, item) for each item in [0, items).
template <class Team, class Body>
void ForEach(const Device& device, Index items, Body body,
             Grid grid = {Block::kSize / Team::kSize}) {
  if (items == 0) return;
  const dim3 blocks(
      static_cast<unsigned>(std::min(CeilDiv(items, grid.teams_in_block), grid.most_blocks)));
  const dim3 threads(static_cast<unsigned>(grid.teams_in_block * Team::kSize));
  const std::size_t shared_bytes = kReduceBytes + grid.shared_bytes;
  const auto kernel = TeamLoop<Team, Body>;
  constexpr std::size_t kSharedWithoutAsking = 48 << 10;
  if (shared_bytes > kSharedWithoutAsking) {  // All of it, so that no other thread lowers it.
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(kReduceBytes + MostSharedBytes(device))),
          "asking for shared memory");
  }
  // Not <<<>>> and cudaGetLastError, which would also return an error that MXNet has left.
  void* arguments[] = {&items, &body};
  // CUDA 11 cannot deduce the kernel's type.
  Check(cudaLaunchKernel<void(Index, Body)>(kernel, blocks, threads, arguments, shared_bytes,
                                            StreamOf(device)),
        "launching a kernel");
}

// Calls body(item, row, col) for each element of `count` matrices.
template <class Body>
void ForEachElement(const Device& device, Index count, Index rows, Index cols, Body body) {
  ForEach<Thread>(device, count * rows * cols, [=] __device__(Thread, Index i) {
    const Index line = i / cols, item = count == 1 ? 0 : line / rows;
    body(item, line - item * rows, i - line * cols);
  });
}

// These two take the first `count` of a batch.
template <class T>
void Copy(const Device& device, const Matrix<T>& source, const Matrix<T>& target,
          Update<T> update = {}, Index count = 1) {
  ForEachElement(device, count, target.rows, target.cols,
                 [=] __device__(Index item, Index row, Index col) {
                   T& element = target.Item(item)(row, col);
                   element = update.Apply(source.Item(item)(row, col), element);
                 });
}

template <class T>
void Fill(const Device& device, const Matrix<T>& target, T value, Index count = 1) {
  ForEachElement(
      device, count, target.rows, target.cols,
      [=] __device__(Index item, Index row, Index col) { target.Item(item)(row, col) = value; });
}

}  // namespace mxop::cuda
