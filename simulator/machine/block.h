// What the warps of one block share: memory, barriers and spare registers.
#pragma once

#include <cstring>
#include <map>

#include "base.h"

namespace simulator {

// Shared addresses start here, so that a null one is out of bounds.
constexpr u32 kSharedBase = 1024;

// Up to 16 bytes that an asynchronous copy has read, and has yet to put into shared memory.
struct PendingCopy {
  u8* to;
  u32 size;
  u8 data[16];

  // Done when the copy is issued, so that reading the target early and reusing it early both show.
  void poison_target() const { std::memset(to, kPoison, size); }
  void land() const { std::memcpy(to, data, size); }
};

// One of the 16 barriers of `bar.sync`.
struct NamedBarrier {
  u32 arrived = 0;   // warps
  u32 expected = 0;  // warps, or 0 for all that have not exited
  u32 generation = 0;

  void release() { *this = {.generation = generation + 1}; }
};

// An `mbarrier`. A phase is complete when all its arrivals and all the bytes that they announced have come.
struct Mbarrier {
  int arrivals_per_phase = 0;
  int pending_arrivals = 0;
  i64 pending_bytes = 0;
  int parity = 0;
  vector<PendingCopy> copies;  // TMA loads, which land as late as they may: when a warp waits here

  void flip_if_complete() {
    require(pending_arrivals >= 0, "too many arrivals at an mbarrier");
    if (pending_arrivals > 0 || pending_bytes != 0) return;
    pending_arrivals = arrivals_per_phase;
    parity ^= 1;
  }
};

struct Block {
  vector<u8> memory;
  NamedBarrier named_barriers[16];
  std::map<u32, Mbarrier> mbarriers;  // by address
  u32 live_warps = 0;
  int spare_registers = 0;  // that `setmaxnreg.dec` has given up, counted for one thread of each warp
  u32 standstills = 0;      // how often no warp could move
  bool delaying = false;    // a warp is waiting for the next standstill, which is therefore no deadlock

  u8* shared(u32 address, u32 size) {
    require(address >= kSharedBase && u64(address) + size <= memory.size(), "a shared access is out of bounds");
    require((address & (size - 1)) == 0, "a shared access is misaligned");
    return memory.data() + address;
  }

  Mbarrier& mbarrier(u32 address) {
    const auto found = mbarriers.find(address);
    require(found != mbarriers.end(), "the mbarrier is not initialized");
    return found->second;
  }
};

}  // namespace simulator
