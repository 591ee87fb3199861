// A 3x3 convolution of any multiple of 64 channels, whose filters stream through shared memory.
//
// A block owns 128 filters, 64 to a warpgroup, and every `splits`-th pair of tiles. Both tiles are multiplied
// from one copy of the filters in registers, which keeps shared memory and L2 within their bandwidth.
#include "halo.cuh"

namespace bbkernels {
namespace {

constexpr int kThreads = 384, kHaloBytes = 184 * 128, kTapBytes = 128 * 128;
using Halos = Ring<2, 2 * kHaloBytes>;
using Taps = Ring<4, kTapBytes>;
constexpr int kStaging = Halos::kBytes + Taps::kBytes, kBarriers = kStaging + 4 * kStagingBytes;
constexpr int kSavedFull = kBarriers + Halos::kBarrierBytes + Taps::kBarrierBytes, kBytes = kSavedFull + 32;

template <class T, int ROWS, Mode MODE>
__global__ __launch_bounds__(kThreads, 1) void wide_conv(const __grid_constant__ HaloMaps maps,
                                                         const __grid_constant__ HaloArguments p) {
  const uint32_t base = shared_base();
  Halos halos{base, base + kBarriers};
  Taps taps{base + Halos::kBytes, base + kBarriers + Halos::kBarrierBytes};
  const int warp = warp_index(), lane = threadIdx.x % 32, slabs = p.inputs / 64, groups = p.outputs / 128;
  const int split = blockIdx.x / groups, first_channel = blockIdx.x % groups * 128, stride = 2 * p.splits;
  const Tiling<ROWS> tiles(p);
  if (threadIdx.x == 0) {
    halos.init(), taps.init();
    for (int i = 0; i < 4; ++i) barrier_init(base + kSavedFull + 8 * i, 1);
    publish_shared();
  }
  __syncthreads();
  await_inputs();

  if (warp >= 8) {
    give_registers<40>();
    if (warp > 9 || lane != 0) return;
    for (int index = 2 * split; index < tiles.count; index += stride) {
      for (int slab = 0; slab < slabs; ++slab) {
        for (int tap = 0; tap < 9 && warp == 8; ++tap, taps.next()) {
          taps.await_empty();
          barrier_expect(taps.full(), kTapBytes);
          tma_load(taps.buffer(), maps.weight, taps.full(), (tap * slabs + slab) * 64, 0, 0, first_channel / 16);
        }
        if (warp == 8) continue;
        halos.await_empty();
        barrier_expect(halos.full(), 2 * tiles.kHaloPixels * 128);
        // An odd tile out is multiplied twice, and finished once.
        for (int i = 0; i < 2; ++i)
          tiles.load(halos.buffer() + i * kHaloBytes, maps, halos.full(), tiles[min(index + i, tiles.count - 1)], slab);
        halos.next();
      }
    }
  } else {
    take_registers<232>();
    const int group = warp / 4;
    const uint32_t staging = base + kStaging + group * 2 * kStagingBytes, saved_full = base + kSavedFull + group * 16;
    Epilogue<T, ROWS, MODE> epilogue(p, maps, first_channel + 64 * group);
    for (int index = 2 * split, turn = 0; index < tiles.count; index += stride, ++turn) {
      float total[2][4 * ROWS];
      clear(total[0]), clear(total[1]);
      for (int slab = 0; slab < slabs; ++slab) {
        // By the last slab the previous stores have left, and a load still has time to arrive.
        for (int i = 0; slab == slabs - 1 && i < min(2, tiles.count - index); ++i)
          epilogue.prepare(tiles[index + i], staging + i * kStagingBytes, saved_full + 8 * i);
        halos.await_full();
        uint32_t filters[2][4][4];
#pragma unroll
        for (int tap = 0; tap < 9; ++tap) {
          taps.await_full();
          if (tap >= 2) await_products<1>();
#pragma unroll
          for (int k = 0; k < 4; ++k)
            load_matrices(filters[tap % 2][k], taps.buffer() + swizzled(16 * warp + lane % 16, 2 * k + lane / 16));
          begin_products();
#pragma unroll
          for (int i = 0; i < 8; ++i)
            multiply<T>(total[i % 2], filters[tap % 2][i / 2],
                        tiles.window(halos.buffer() + i % 2 * kHaloBytes, tap, i / 2));
          commit_products();
          taps.release();
        }
        await_products<0>(), pin(total[0]), pin(total[1]);
        halos.release();
      }
      if (!kPools<MODE>) sync_threads(1 + group, 128);
      epilogue.finish(tiles[index], total[0], staging, saved_full, turn);
      if (index + 1 < tiles.count)
        epilogue.finish(tiles[index + 1], total[1], staging + kStagingBytes, saved_full + 8, turn);
    }
    epilogue.close(split);
  }
}

template <class T>
struct Launcher {
  template <int ROWS, Mode MODE>
  static void start(const HaloArguments& p, cudaStream_t stream) {
    launch<wide_conv<T, ROWS, MODE>>(p.outputs / 128 * p.splits, kThreads, kBytes, stream, HaloMaps(p, 128), p);
  }
  template <int ROWS>
  static void choose(const HaloArguments& p, cudaStream_t stream) {
    (p.mode == kStore ? start<ROWS, kStore> : p.mode == kPool ? start<ROWS, kPool> : start<ROWS, kGradient>)(p, stream);
  }
  static void run(const HaloArguments& p, cudaStream_t stream) { (p.rows == 14 ? choose<14> : choose<16>)(p, stream); }
};

}  // namespace

const NativeKernel kWideConv = native_kernel<HaloArguments, Launcher>();

}  // namespace bbkernels
