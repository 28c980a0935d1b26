// Runs over a batch of small matrices in one launch, with a thread, a warp or a block for each.
#pragma once

#include "kernel/cuda/algebra.h"
#include "kernel/switch_sizes.h"

namespace mxop::cuda {

// Cuts one team's scratch memory into pieces. Without memory it only measures.
template <class T>
class TeamArena {
 public:
  MXOP_SHARED explicit TeamArena(T* memory = nullptr) : memory_(memory) {}

  template <class U>
  MXOP_SHARED U* Take(Index count) {
    static_assert(alignof(U) <= alignof(T));
    T* piece = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += CeilDiv(count * sizeof(U), sizeof(T));
    return reinterpret_cast<U*>(piece);
  }

  // An odd stride puts the elements of a column into different banks of shared memory.
  template <class U>
  MXOP_SHARED Matrix<U> TakeMatrix(Index rows, Index cols) {
    return {Take<U>(rows * (cols | 1)), rows, cols, cols | 1, 1};
  }

  MXOP_SHARED Index used() const { return used_; }

 private:
  T* memory_;
  Index used_ = 0;
};

template <class Team, class T, class Body>
void LaunchTeams(const Device& device, Index matrices, Index elements, T* global, Grid grid,
                 Body body) {
  ForEach<Team>(
      device, matrices,
      [=] __device__(Team team, Index item) {
        const Index slot = threadIdx.x / Team::kSize;
        T* const block = global != nullptr ? global + blockIdx.x * grid.teams_in_block * elements
                                           : SharedScratch<T>();
        TeamArena<T> arena(block + slot * elements);
        body(team, item, arena);
        team.Sync();  // Before the next matrix takes over the scratch memory.
      },
      grid);
}

// How teams share out a batch. Their scratch memory is in shared memory where it fits, and else in
// a part of the workspace whose size does not depend on the batch's.
template <class T>
class TeamPlan {
 public:
  // `scratch` has measured what one team needs.
  TeamPlan(Arena& arena, const Device& device, Index matrices, Index rows, Index cols,
           const TeamArena<T>& scratch)
      : matrices_(matrices), elements_(scratch.used() | 1) {
    // Several teams share no more than this, so that a processor holds several such blocks.
    constexpr Index kSharedBytes = (48 << 10) - kReduceBytes;
    constexpr Index kWorkspaceBytes = 128 << 20, kResidentBlocks = 1024;
    const Index bytes = elements_ * sizeof(T), fit = kSharedBytes / bytes;
    team_size_ = rows * cols <= 36 && fit >= kWarpSize ? Thread::kSize
                 : std::max(rows, cols) <= 2 * kWarpSize && rows * cols <= 1024 && fit >= 1
                     ? Warp::kSize
                     : Block::kSize;
    // Two warps at most of single threads, so that a few thousand matrices reach every processor.
    const Index wanted =
        team_size_ == 1 ? (fit >= 2 * kWarpSize ? 2 : 1) * kWarpSize : Block::kSize / team_size_;
    grid_.teams_in_block = std::clamp<Index>(fit, 1, wanted);
    if (bytes <= MostSharedBytes(device)) {
      grid_.shared_bytes = grid_.teams_in_block * bytes;
    } else {
      grid_.most_blocks =
          std::clamp<Index>(kWorkspaceBytes / bytes, 1, std::min(matrices, +kResidentBlocks));
      global_ = arena.Take<T>(grid_.most_blocks * elements_);
    }
  }

  // Calls body(team, item, team_arena) for each matrix.
  template <class Body>
  void Run(const Device& device, Body body) const {
    if (team_size_ == Thread::kSize)
      return LaunchTeams<Thread>(device, matrices_, elements_, global_, grid_, body);
    if (team_size_ == Warp::kSize)
      return LaunchTeams<Warp>(device, matrices_, elements_, global_, grid_, body);
    LaunchTeams<Block>(device, matrices_, elements_, global_, grid_, body);
  }

 private:
  Index matrices_, elements_;
  int team_size_;
  Grid grid_{};
  T* global_ = nullptr;
};

// The plan for teams that each build a Scratch(arena, sizes...).
template <class Scratch, class T, class... Sizes>
TeamPlan<T> PlanTeams(Arena& arena, const Device& device, Index matrices, Index rows, Index cols,
                      Sizes... sizes) {
  TeamArena<T> measure;
  Scratch(measure, rows, cols, sizes...);
  return {arena, device, matrices, rows, cols, measure};
}

}  // namespace mxop::cuda
