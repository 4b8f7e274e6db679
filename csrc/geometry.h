// Numbers the clusters of a grid and the threads of a cluster, x fastest.
#pragma once

#include "host_abi.h"
#include "plan.h"

namespace tilewright {

class Geometry {
 public:
  explicit Geometry(const Launch& launch) : launch_(launch) {}

  int block_threads() const { return launch_.block[0] * launch_.block[1] * launch_.block[2]; }
  int cluster_blocks() const { return launch_.cluster[0] * launch_.cluster[1] * launch_.cluster[2]; }
  uint64_t clusters() const { return uint64_t{launch_.grid[0]} * launch_.grid[1] * launch_.grid[2] / cluster_blocks(); }

  void PlaceBlock(tw::Thread& thread, uint64_t cluster, int rank) const {
    for (int axis = 0; axis < 3; ++axis) {
      const uint32_t size = launch_.cluster[axis], count = launch_.grid[axis] / size;
      thread.grid[axis] = launch_.grid[axis];
      thread.block[axis] = cluster % count * size + rank % size;
      cluster /= count;
      rank /= size;
    }
  }

  void PlaceThread(tw::Thread& thread, int rank) const {
    thread.rank = rank;
    for (int axis = 0; axis < 3; ++axis) {
      thread.thread[axis] = rank % launch_.block[axis];
      rank /= launch_.block[axis];
    }
  }

 private:
  const Launch& launch_;
};

}  // namespace tilewright
