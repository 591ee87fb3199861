// The state of one warp.
#pragma once

#include <deque>
#include <functional>

#include "block.h"

namespace simulator {

// Asynchronous work under `commit_group` and `wait_group`. It finishes as late as it may: in the wait.
template <class Work>
class AsyncGroups {
 public:
  void add(Work work) { queue_.push_back({open_group_, std::move(work)}); }
  void commit() { ++open_group_; }
  bool empty() const { return queue_.empty(); }
  void clear() { queue_.clear(); }

  // Finishes all committed groups but the latest `left_pending`.
  template <class Finish>
  void wait(u32 left_pending, Finish finish) {
    while (!queue_.empty() && queue_.front().group + left_pending < open_group_) {
      finish(queue_.front().work);
      queue_.pop_front();
    }
  }

 private:
  struct Entry {
    u32 group;
    Work work;
  };
  std::deque<Entry> queue_;
  u32 open_group_ = 0;
};

// Every register holds 64 bits a lane, whatever its PTX type. Bits beyond that type mean nothing.
struct alignas(64) Register {
  u64 lanes[kLanes];
};

// Lanes that are at the same instruction. A warp has several paths while it diverges.
struct Path {
  int next;
  Mask lanes;
  bool stalled = false;
};

// The shared memory that a `wgmma` read, which must stay as it is until the `wgmma` is waited for.
struct WgmmaReads {
  vector<u32> chunks;  // addresses of 16 bytes each
  u64 checksum;
};

struct Warp {
  Block* block;
  int index;
  vector<Register> registers;
  vector<Path> paths;
  Mask live_lanes;
  int register_budget;     // for each thread, as `setmaxnreg` counts; 0 if unknown
  i64 awaited_generation;  // of the named barrier at which it has arrived, or -1
  i64 awaited_standstill;  // until which its `wgmma` is held back, or -1
  AsyncGroups<PendingCopy> async_copies[kLanes];
  AsyncGroups<std::function<void()>> tma_stores[kLanes];
  AsyncGroups<WgmmaReads> wgmmas;

  // The lanes of a register: `warp[number][lane]`.
  u64* operator[](int number) { return registers[number].lanes; }
};

}  // namespace simulator
