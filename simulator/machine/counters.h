// The work that a launch does. These are counts: nothing here models time.
#pragma once

#include "base.h"

namespace simulator {

constexpr u32 kSectorBytes = 32;  // the unit in which L2 and DRAM move data
constexpr u32 kRowBytes = 128;    // what shared memory and L1 serve in one pass

struct Counters {
  u64 instructions;  // PTX instructions, of whole warps
  u64 flops;         // on the tensor cores
  u64 shared_bytes;  // through shared memory and L1, in whole rows, so a bank conflict costs another row
  u64 l2_bytes;      // in whole sectors, as if L1 never hit
  u64 dram_bytes;    // the sectors that the launch reads and those that it writes, each once
};

// Of the launch that is running.
inline Counters counters;

// One warp's access, just made, in which lane l touches `addresses[l] + offset`.
void count_shared_access(const u64* addresses, i64 offset, Mask mask, u32 bytes_per_lane);
void count_global_access(const u64* addresses, i64 offset, Mask mask, bool through_l1);

}  // namespace simulator
