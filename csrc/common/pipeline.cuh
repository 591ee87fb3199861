// A ring of stages in shared memory, which one producer thread fills by TMA and eight consumer warps drain.
#pragma once

#include "tiles.cuh"

namespace bbkernels {

constexpr int kConsumerWarps = 2 * kWarpgroupWarps;
constexpr int kConsumerThreads = kConsumerWarps * kWarpThreads;

// __syncthreads for the consumers. It shares a named barrier with `sync_warpgroup`, so a kernel uses only one of them.
DEVICE void sync_consumers() { named_barrier_sync(1, kConsumerThreads); }

// One thread's place in the ring. Each stage has a `full` mbarrier, which completes when its bytes have landed, and
// an `empty` one, which completes when every consumer warp has released it.
//
//   producer: wait_empty, mbarrier_arrive_expect_tx and tma_load on full_barrier, advance
//   consumer: wait_full, read the buffer, release
template <int STAGES, int STAGE_BYTES>
struct Pipeline {
  static constexpr int kStages = STAGES;
  static constexpr int kBytes = STAGES * STAGE_BYTES;
  static constexpr int kStageBarrierBytes = 2 * kMbarrierBytes;
  static constexpr int kBarrierBytes = STAGES * kStageBarrierBytes;
  static_assert(STAGE_BYTES % kSwizzleAlignment == 0, "every stage starts with a swizzled tile");

  uint32_t buffers;
  uint32_t barriers;
  int stage = 0;
  int phase = 0;  // flips with each trip round the ring

  DEVICE uint32_t buffer() const { return buffers + stage * STAGE_BYTES; }
  DEVICE uint32_t full_barrier() const { return barriers + stage * kStageBarrierBytes; }
  DEVICE uint32_t empty_barrier() const { return full_barrier() + kMbarrierBytes; }

  DEVICE void init_barriers() const {
    for (int i = 0; i < STAGES; ++i) {
      const uint32_t full = barriers + i * kStageBarrierBytes;
      mbarrier_init(full, 1);
      mbarrier_init(full + kMbarrierBytes, kConsumerWarps);
    }
  }

  DEVICE void advance() {
    if (++stage == STAGES) {
      stage = 0;
      phase ^= 1;
    }
  }

  // Waits for the previous trip's phase, so on the first trip it returns at once.
  DEVICE void wait_empty() const { mbarrier_wait(empty_barrier(), phase ^ 1); }
  DEVICE void wait_full() const { mbarrier_wait(full_barrier(), phase); }

  // Hands the stage back for the whole warp, and advances.
  DEVICE void release() {
    __syncwarp();
    if (threadIdx.x % kWarpThreads == 0) mbarrier_arrive(empty_barrier());
    advance();
  }
};

}  // namespace bbkernels
