// A 3x3 convolution of 64 or 128 channels, for VGG's first stages and their input gradients.
// A block keeps 64 filters in shared memory, and each of its warpgroups takes tiles in turn.
#include "halo.cuh"

namespace bbkernels {
namespace {

constexpr int kRows = 16, kHaloPixels = Tiling<kRows>::kHaloPixels, kHaloBytes = 192 * 128;

template <int SLABS, Mode MODE>
struct Layout {
  // A warpgroup that makes its own halo tiles spends longer away from the tensor cores, so there are more.
  static constexpr int kGroups = MODE == kFromImage ? 3 : 2, kStages = MODE == kFromImage ? 1 : 2 / SLABS;
  static constexpr int kWeightBytes = 9 * SLABS * 64 * 128, kGroupBytes = kStages * kHaloBytes + kStagingBytes;
  static constexpr int kBarriers = kWeightBytes + kGroups * kGroupBytes, kBytes = kBarriers + 64,
                       kThreads = 128 * kGroups;
};

// The first convolution, of three filter rows by four pixels by four channels, the fourth of each unused.
template <class T>
struct FirstConv {
  uint32_t filters, table;
  uint32_t a[3][3][4];

  // Lane t of four loads pixel t whole, so the filters' columns are put in that order.
  DEVICE void prepare(const HaloArguments& p) {
    for (int i = threadIdx.x; i < 64 * 24; i += blockDim.x)
      shared<uint32_t>(filters + swizzled(i / 24, i % 24 / 8 * 2 + i % 2) + i % 8 / 2 * 4) =
          static_cast<const uint32_t*>(p.first_weight)[i];
    if (threadIdx.x < 64) {
      const Affine affine =
          Affine::load(p.first_affine, threadIdx.x, 64).after_bias(static_cast<const T*>(p.first_bias), threadIdx.x);
      shared<float>(table + 4 * threadIdx.x) = affine.scale,
                                shared<float>(table + 256 + 4 * threadIdx.x) = affine.shift;
    }
    publish_shared();
    __syncthreads();
  }
  // Where this thread's row e of product m lies in the image, if it does.
  DEVICE static bool locate(const HaloArguments& p, const Tile& tile, int m, int e, int& row, int& column) {
    const int pixel = 64 * m + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * e;
    row = tile.top - 1 + pixel / 10, column = tile.left - 1 + pixel % 10;
    return pixel < kHaloPixels && unsigned(row) < unsigned(p.height) && unsigned(column) < unsigned(p.width);
  }
  DEVICE void fetch(const HaloArguments& p, const Tile& tile) {
    const uint2* image = static_cast<const uint2*>(p.x) + tile.image * (p.height + 2) * p.x_pitch + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 6; ++i) {
      int row, column;
      const bool inside = locate(p, tile, i / 2, i % 2, row, column) && threadIdx.x % 4 < 3;
#pragma unroll
      for (int down = 0; down < 3; ++down) {
        const uint2 pixel = inside ? image[(row + down) * int(p.x_pitch) + column] : uint2{};
        a[i / 2][down][i % 2] = pixel.x, a[i / 2][down][i % 2 + 2] = pixel.y;
      }
    }
  }
  DEVICE void fill(const HaloArguments& p, const Tile& tile, uint32_t halo) {
    float total[3][32];
#pragma unroll
    for (int m = 0; m < 3; ++m) pin(a[m]), clear(total[m]);
    begin_products();
#pragma unroll
    for (int i = 0; i < 9; ++i) multiply<T>(total[i % 3], a[i % 3][i / 3], advance(matrix(filters), i / 3 * 32));
    commit_products(), await_products<0>();
#pragma unroll
    for (int m = 0; m < 3; ++m) {
      pin(total[m]);
      int row, column;
      const bool inside[] = {locate(p, tile, m, 0, row, column), locate(p, tile, m, 1, row, column)};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        uint32_t block[4];
        activate_block<T, 256>(block, table + 64 * k,
                               [&](int r) { return float2{total[m][8 * k + 2 * r], total[m][8 * k + 2 * r + 1]}; });
#pragma unroll
        for (int r = 0; r < 4; ++r) block[r] = inside[r % 2] ? block[r] : 0;
        store_matrices(
            halo + swizzled(64 * m + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 16, 2 * k + threadIdx.x % 32 / 16),
            block);
      }
    }
    publish_shared();
  }
};

template <class T, int SLABS, Mode MODE, class L = Layout<SLABS, MODE>>
__global__ __launch_bounds__(L::kThreads, 1) void halo_conv(const __grid_constant__ HaloMaps maps,
                                                            const __grid_constant__ HaloArguments p) {
  const int group = warp_index() / 4;
  const uint32_t base = shared_base(), halos = base + L::kWeightBytes + group * L::kGroupBytes;
  const uint32_t staging = halos + L::kStages * kHaloBytes;
  const uint32_t loaded = base + L::kBarriers, full = loaded + 8 + group * 24, saved_full = full + 16;
  const int groups = p.outputs / 64, first_channel = blockIdx.x % groups * 64;
  const int worker = blockIdx.x / groups * L::kGroups + group, workers = L::kGroups * p.splits;
  const Tiling<kRows> tiles(p);
  // Load n is one slab of 64 channels of the worker's tile n / SLABS.
  const auto load = [&](int n) {
    const int index = worker + n / SLABS * workers, stage = n % L::kStages;
    if (MODE != kFromImage && threadIdx.x % 128 == 0 && index < tiles.count) {
      barrier_expect(full + 8 * stage, kHaloPixels * 128);
      tiles.load(halos + stage * kHaloBytes, maps, full + 8 * stage, tiles[index], n % SLABS);
    }
    __syncwarp();
  };
  if (threadIdx.x == 0) {
    for (int i = 0; i < 7; ++i) barrier_init(loaded + 8 * i, 1);
    publish_shared();
  }
  __syncthreads();
  await_inputs();

  if (threadIdx.x == 0) {
    barrier_expect(loaded, L::kWeightBytes);
    for (int i = 0; i < 9 * SLABS; ++i)
      tma_load(base + i * 8192, maps.weight, loaded, i * 64, 0, 0, first_channel / 16);
  }
  for (int n = 0; n < L::kStages; ++n) load(n);
  Epilogue<T, kRows, MODE> epilogue(p, maps, first_channel);
  // Pooling needs no staging, which leaves room for the first convolution's filters.
  FirstConv<T> first{base + L::kWeightBytes + kHaloBytes, base + L::kWeightBytes + kHaloBytes + 8192};
  if constexpr (MODE == kFromImage) {
    first.prepare(p);
    if (worker < tiles.count) first.fetch(p, tiles[worker]);
  }
  barrier_wait(loaded, 0);

  for (int index = worker, turn = 0; index < tiles.count; index += workers, ++turn) {
    const Tile tile = tiles[index];
    float total[64];
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      const int n = turn * SLABS + slab, stage = n % L::kStages;
      if constexpr (MODE == kFromImage) {
        first.fill(p, tile, halos);
        sync_threads(1 + group, 128);
        if (index + workers < tiles.count) first.fetch(p, tiles[index + workers]);
      } else {
        if (slab == 0) epilogue.prepare(tile, staging, saved_full);
        barrier_wait(full + 8 * stage, n / L::kStages & 1);
      }
      if (slab == 0) clear(total);
      begin_products();
#pragma unroll
      for (int k = 0; k < 36; ++k)
        multiply<T>(total, advance(matrix(base), (k / 4 * SLABS + slab) * 8192 + k % 4 * 32),
                    tiles.window(halos + stage * kHaloBytes, k / 4, k % 4));
      commit_products(), await_products<0>(), pin(total);
      sync_threads(1 + group, 128);
      load(n + L::kStages);
    }
    epilogue.finish(tile, total, staging, saved_full, turn);
  }
  epilogue.close(worker);
}

template <class T>
struct Launcher {
  template <int SLABS, Mode MODE>
  static void start(const HaloArguments& p, cudaStream_t stream) {
    using L = Layout<SLABS, MODE>;
    launch<halo_conv<T, SLABS, MODE>>(p.outputs / 64 * p.splits, L::kThreads, L::kBytes, stream, HaloMaps(p, 64), p);
  }
  template <int SLABS>
  static void choose(const HaloArguments& p, cudaStream_t stream) {
    (p.mode == kStore  ? start<SLABS, kStore>
     : p.mode == kPool ? start<SLABS, kPool>
                       : start<SLABS, kGradient>)(p, stream);
  }
  static void run(const HaloArguments& p, cudaStream_t stream) {
    (p.mode == kFromImage ? start<1, kFromImage> : p.inputs == 64 ? choose<1> : choose<2>)(p, stream);
  }
};

}  // namespace

const NativeKernel kHaloConv = native_kernel<HaloArguments, Launcher>();

}  // namespace bbkernels
