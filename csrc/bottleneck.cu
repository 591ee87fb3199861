// BN-ReLU-1x1 into a stored bottleneck of 128 channels, with its statistics. A block owns every
// gridDim.x-th tile of 128 pixels, and each of its two warpgroups half of that.
#include "launch.cuh"
#include "parts.cuh"

namespace bbkernels {
namespace {

struct Arguments {
  int64_t bfloat16;
  const void* x;
  int64_t x_pitch, channels;
  const float* before;
  const void* weight;  // [128, channels]
  void* out;
  int64_t out_pitch;
  float *partials, *counts;  // four rows for each block
  int64_t pixels, blocks, backwards;
};

constexpr int kPixels = 128, kThreads = 288, kTileBytes = 128 * 128, kHalfBytes = 64 * 128;
using Input = Ring<5, 2 * kTileBytes + 1024>;
constexpr int kStaging = Input::kBytes, kBarriers = kStaging + 4 * kHalfBytes,
              kBytes = kBarriers + Input::kBarrierBytes;

template <class T>
__global__ __launch_bounds__(kThreads, 1) void bottleneck(const __grid_constant__ CUtensorMap x,
                                                          const __grid_constant__ CUtensorMap before,
                                                          const __grid_constant__ CUtensorMap weight,
                                                          const __grid_constant__ CUtensorMap out, const Arguments p) {
  const uint32_t base = shared_base();
  Input input{base, base + kBarriers};
  const int warp = warp_index(), lane = threadIdx.x % 32;
  const int pixels = p.pixels, tiles = (pixels + kPixels - 1) / kPixels, chunks = (int(p.channels) + 63) / 64;
  const auto first_pixel = [&](int tile) { return (p.backwards ? tiles - 1 - tile : tile) * kPixels; };
  if (threadIdx.x == 0) input.init(), publish_shared();
  __syncthreads();
  await_inputs();

  if (warp == 8) {
    if (lane != 0) return;
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      for (int chunk = 0; chunk < chunks; ++chunk, input.next()) {
        input.await_empty();
        barrier_expect(input.full(), 2 * kTileBytes + 512);
        tma_load(input.buffer(), x, input.full(), 64 * chunk, first_pixel(tile));
        tma_load(input.buffer() + kTileBytes, weight, input.full(), 64 * chunk, 0);
        tma_load(input.buffer() + 2 * kTileBytes, before, input.full(), 64 * chunk, 0);
      }
    }
    return;
  }

  const int group = warp / 4;
  const bool leads = threadIdx.x % 128 == 0;
  const uint32_t staging = base + kStaging + group * 2 * kHalfBytes;
  Moments<2> moments;
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    float total[64];
    narrow<T, kPixels>(total, input, chunks, warp);
    if (leads) await_store_reads();
    sync_threads(1 + group, 128);
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      uint32_t block[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) block[r] = pack<T>(total[8 * k + 2 * r], total[8 * k + 2 * r + 1]);
      store_matrices(staging + k / 4 * kHalfBytes + swizzled(warp % 4 * 16 + lane % 16, k % 4 * 2 + lane / 16), block);
    }
    publish_shared();
    sync_threads(1 + group, 128);
    const int first = first_pixel(tile) + 64 * group;
    if (leads && first < pixels) tma_store(out, staging, 0, first), tma_store(out, staging + kHalfBytes, 64, first);
    if (!p.partials) continue;
    // Read back by columns, a thread needs the running statistics of only two channels.
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int row = warp % 4 / 2 * 32 + i;
      const float2 value =
          unpack<T>(shared<uint32_t>(staging + warp % 2 * kHalfBytes + swizzled(row, lane / 4) + lane % 4 * 4));
      moments.add({value.x, value.y}, first + row < pixels);
    }
  }
  if (p.partials) moments.store<1, 1>(p.partials, p.counts, blockIdx.x * 4 + warp / 2, threadIdx.x % 64 * 2, 1, 128);
  if (leads) await_stores();
}

template <class T>
struct Launcher {
  static void run(const Arguments& p, cudaStream_t stream) {
    launch<bottleneck<T>>(p.blocks, kThreads, kBytes, stream, matrix_map(p.x, p.pixels, p.channels, p.x_pitch, kPixels),
                          affine_map(p.before, p.channels), matrix_map(p.weight, 128, p.channels, p.channels, 128),
                          matrix_map(p.out, p.pixels, 128, p.out_pitch, 64), p);
  }
};

}  // namespace

const NativeKernel kBottleneck = native_kernel<Arguments, Launcher>();

}  // namespace bbkernels
