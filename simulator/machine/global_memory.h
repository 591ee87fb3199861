// Global memory is the host's own. Kernels may touch only the allocations that they are given.
#pragma once

#include <cstdlib>
#include <memory>
#include <utility>

#include "base.h"

namespace simulator {

// Blocks are numbered from 1 in the order in which they run, across launches, and each byte remembers
// the block that last changed it. That shows races between blocks, and between overlapping launches.
class GlobalMemory {
 public:
  // Starts afresh with these allocations, each an address and a size.
  void allow(const vector<std::pair<u64, u64>>& allocations);

  void begin_launch();
  // Under programmatic dependent launch a block `overlaps` the previous launch until it waits for it.
  void begin_block(bool overlaps);
  void wait_for_previous_launch() { overlapping_ = false; }
  bool overlapping() const { return overlapping_; }

  void read(void* to, u64 address, u64 size);
  void write(u64 address, const void* from, u64 size);

  // Of the allocation that was last read or written.
  u64 recent_allocation() const { return recent_ ? recent_->begin : 0; }

 private:
  struct Allocation {
    u64 begin, end;
    // From calloc, so that pages which nothing touches cost nothing.
    std::unique_ptr<u32[], decltype(&free)> writers;
    vector<u32> sector_reads, sector_writes;  // the launch that last did so

    bool holds(u64 address, u64 size) const { return begin <= address && address + size <= end; }
  };

  // Checks the bounds and counts the DRAM traffic. Returns the writers of the bytes.
  u32* touch(u64 address, u64 size, bool writes);
  bool is_rival(u32 writer) const { return writer >= launch_ && writer != block_; }

  vector<Allocation> allocations_;
  Allocation* recent_ = nullptr;
  u32 block_ = 0;
  u32 launch_ = 1, previous_launch_ = 1;  // each the number of its first block
  bool overlapping_ = false;
};

inline GlobalMemory global_memory;

}  // namespace simulator
