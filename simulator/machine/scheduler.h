// Runs a kernel: one block at a time, and in it each warp until it must wait.
// Blocks and warps take their turns in a random order, so that a missing barrier gives a wrong result.
#pragma once

#include "kernel.h"

namespace simulator {

struct LaunchShape {
  u32 grid[3];
  u32 threads;
  u32 dynamic_shared_bytes;
  bool overlaps;           // programmatic dependent launch
  int registers_at_entry;  // for each thread, as ptxas decided; 0 if unknown
};

void run(const Kernel& kernel, const LaunchShape& shape);

void seed_scheduler(u32 seed);

// Half of a warp's waits for a `wgmma` last until no other warp can move, which gives the others every
// chance to overwrite its operands. True while this wait lasts.
bool wgmma_is_late(Warp& warp);

}  // namespace simulator
