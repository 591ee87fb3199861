// BN-ReLU-1x1 into a stored bottleneck of 128 channels, with its statistics.
//
// A block owns every gridDim.x-th tile of 128 pixels. Warps 0-7 are two consumer warpgroups, each with 64 of those
// pixels. One lane of warp 8 is the producer.
#include "../common/bottleneck_mainloop.cuh"
#include "../common/epilogues.cuh"
#include "../common/launch.cuh"
#include "../common/registration.h"
#include "../common/tensor_maps.h"

namespace bbkernels {
namespace {

#define FIELDS(FIELD)                                                         \
  FIELD(int64_t, bfloat16)                                                    \
  FIELD(const void*, x)   /* [pixels, channels] */                            \
  FIELD(int64_t, x_pitch) /* elements from one pixel to the next */           \
  FIELD(int64_t, channels)                                                    \
  FIELD(const float*, before) /* the affine of x */                           \
  FIELD(const void*, weight)  /* [128, channels] */                           \
  FIELD(void*, out)           /* [pixels, 128] */                             \
  FIELD(int64_t, out_pitch)                                                   \
  FIELD(float*, partials) /* statistics, four rows for each block; or null */ \
  FIELD(float*, counts)   /* the pixels in each of those rows */              \
  FIELD(int64_t, pixels)                                                      \
  FIELD(int64_t, blocks)                                                      \
  FIELD(int64_t, backwards) /* whether to take the last tile first */
DECLARE_ARGUMENTS(FIELDS);

constexpr int kThreads = kConsumerThreads + kWarpThreads;
constexpr int kProducerWarp = kConsumerWarps;
constexpr int kTilePixels = 128;
constexpr int kWarpgroupPixels = kTilePixels / 2;
constexpr int kPartialRowsPerBlock = 4;

// Shared memory:
//
//   0          5 stages of  | x [128, 64] 16 KB | weight [128, 64] 16 KB | affine, padded, 1 KB |
//   kStaging   2 warpgroups | out [64, 64] of channels 0-63, 8 KB | of channels 64-127, 8 KB |
//   kBarriers  the pipeline's mbarriers
constexpr int kStageWeight = kTilePixels * kRowBytes;
constexpr int kStageAffine = kStageWeight + kBottleneckWeightBytes;
constexpr int kStageLoadBytes = kStageAffine + kSlabAffineBytes;
using InputPipeline = Pipeline<5, kStageAffine + kSwizzleAlignment>;
constexpr int kOutSlabBytes = kWarpgroupPixels * kRowBytes;
constexpr int kStaging = InputPipeline::kBytes;
constexpr int kBarriers = kStaging + 2 * 2 * kOutSlabBytes;
constexpr int kSharedBytes = kBarriers + InputPipeline::kBarrierBytes;

static_assert(kSharedBytes <= kMaxSharedBytes);
static_assert(kStaging % kSwizzleAlignment == 0 && kOutSlabBytes % kSwizzleAlignment == 0);
static_assert(kBarriers % kMbarrierBytes == 0);
static_assert(kTilePixels == 16 * kConsumerWarps, "a warp holds 16 rows of a wgmma");

template <class T>
__global__ __launch_bounds__(kThreads, 1) void bottleneck(const __grid_constant__ CUtensorMap x,
                                                          const __grid_constant__ CUtensorMap before,
                                                          const __grid_constant__ CUtensorMap weight,
                                                          const __grid_constant__ CUtensorMap out,
                                                          const Arguments args) {
  // ---- Set up
  const uint32_t base = shared_base();
  InputPipeline input{base, base + kBarriers};
  const int warp = warp_index();
  const int lane = threadIdx.x % kWarpThreads;
  const int pixels = args.pixels;
  const int tiles = (pixels + kTilePixels - 1) / kTilePixels;
  const int slabs = (int(args.channels) + kSlabChannels - 1) / kSlabChannels;
  const auto first_pixel_of = [&](int tile) { return (args.backwards ? tiles - 1 - tile : tile) * kTilePixels; };
  if (threadIdx.x == 0) {
    input.init_barriers();
    fence_proxy_async();
  }
  __syncthreads();
  griddep_wait_and_launch_dependents();

  // ---- Producer: load one slab of channels into each stage
  if (warp == kProducerWarp) {
    if (lane != 0) return;
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      for (int slab = 0; slab < slabs; ++slab) {
        input.wait_empty();
        mbarrier_arrive_expect_tx(input.full_barrier(), kStageLoadBytes);
        const int channel = kSlabChannels * slab;
        tma_load(input.buffer(), x, input.full_barrier(), channel, first_pixel_of(tile));
        tma_load(input.buffer() + kStageWeight, weight, input.full_barrier(), channel, 0);
        tma_load(input.buffer() + kStageAffine, before, input.full_barrier(), channel, 0);
        input.advance();
      }
    }
    return;
  }

  // ---- Consumers
  const int warpgroup = warp / kWarpgroupWarps;
  const bool is_leader = threadIdx.x % kWarpgroupThreads == 0;
  const uint32_t staging = base + kStaging + warpgroup * 2 * kOutSlabBytes;
  Moments<2> moments;
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    // ---- Mainloop
    float accumulator[64];
    bottleneck_mainloop<T, kTilePixels>(accumulator, input, slabs, warp);

    // ---- Stage the result, once TMA has read the previous one
    if (is_leader) tma_store_wait_read();
    sync_warpgroup(warpgroup);
#pragma unroll
    for (int k = 0; k < kBottleneckChannels / 16; ++k) {
      uint32_t fragment[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const float2 pair = accumulator_pair(accumulator, k, r);
        fragment[r] = pack<T>(pair.x, pair.y);
      }
      const uint32_t out_slab = staging + k / 4 * kOutSlabBytes;
      const int row = warp % kWarpgroupWarps * 16 + lane % 16;
      const int chunk = k % 4 * 2 + lane / 16;
      stmatrix(out_slab + swizzled(row, chunk), fragment);
    }
    fence_proxy_async();
    sync_warpgroup(warpgroup);

    // ---- Store it
    const int first_pixel = first_pixel_of(tile) + kWarpgroupPixels * warpgroup;
    if (is_leader && first_pixel < pixels) {
      tma_store(out, staging, 0, first_pixel);
      tma_store(out, staging + kOutSlabBytes, kSlabChannels, first_pixel);
    }

    // ---- Statistics. Read back by columns, a thread has only two channels. A warp takes 32 pixels of one slab.
    if (!args.partials) continue;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int row = warp % kWarpgroupWarps / 2 * 32 + i;
      const uint32_t out_slab = staging + warp % 2 * kOutSlabBytes;
      const uint32_t address = out_slab + swizzled(row, lane / 4) + lane % 4 * (2 * kElementBytes);
      const float2 value = unpack<T>(shared<uint32_t>(address));
      moments.add({value.x, value.y}, first_pixel + row < pixels);
    }
  }

  // ---- Finish. Two warps fill one row of partials.
  if (args.partials) {
    const int row = blockIdx.x * kPartialRowsPerBlock + warp / 2;
    const int channel = threadIdx.x % (2 * kWarpThreads) * 2;
    moments.store</*LANES=*/1>(args.partials, args.counts, row, channel, /*channel_step=*/1, kBottleneckChannels);
  }
  if (is_leader) tma_store_wait();
}

template <class T>
struct Launcher {
  static void run(const Arguments& args, cudaStream_t stream) {
    const auto x = matrix_map(args.x, args.pixels, args.channels, args.x_pitch, kTilePixels);
    const auto before = affine_map(args.before, args.channels);
    const auto weight = matrix_map(args.weight, kBottleneckChannels, args.channels, args.channels, kBottleneckChannels);
    const auto out = matrix_map(args.out, args.pixels, kBottleneckChannels, args.out_pitch, kWarpgroupPixels);
    launch<bottleneck<T>>(args.blocks, kThreads, kSharedBytes, stream, x, before, weight, out, args);
  }
};

const Registration registration = register_kernel<Arguments, Launcher>("hopper_bottleneck");

}  // namespace
}  // namespace bbkernels
