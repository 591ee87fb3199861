// A 3x3 convolution of 64 or 128 channels, for VGG's first stages and their input gradients.
//
// A block keeps 64 filters in shared memory, and each of its two warpgroups takes tiles of 16x8 pixels in turn.
// One halo tile serves all nine taps: a tap is only another start address, since the swizzle is a function of
// the address. Pixels are the product's columns, so a pooling window lies in one thread.
#include "launch.cuh"
#include "parts.cuh"

namespace bbkernels {
namespace {

// kFromImage computes the halo tile itself, by a convolution of a packed image, and pools.
enum Mode { kStore, kPool, kGradient, kFromImage };

struct Arguments {
  int64_t bfloat16, mode;
  const void* x;
  int64_t x_pitch, inputs;  // a packed image's pitch is its width
  const void* weight;       // [outputs, 9, inputs]
  int64_t outputs;
  const void* bias;
  const float* affine;  // after the convolution; for a gradient, that of `saved`
  int64_t relu;
  void* out;
  int64_t out_pitch;
  uint8_t* winners;
  const void* saved;
  int64_t saved_pitch;
  float *partials, *counts;               // statistics or sums, two rows for each split
  const void *first_weight, *first_bias;  // [64, 3, 4, 4]
  const float* first_affine;
  int64_t batch, height, width, splits, backwards;
};

constexpr int kThreads = 256, kRows = 16, kHaloPixels = 10 * (kRows + 2), kHaloBytes = 192 * 128,
              kOutBytes = kRows * 8 * 128;
constexpr uint8_t kNoWinner = 255;

template <int SLABS>
struct Layout {
  static constexpr int kStages = 2 / SLABS, kWeightBytes = 9 * SLABS * 64 * 128;
  static constexpr int kGroupBytes = kStages * kHaloBytes + kOutBytes, kBarriers = kWeightBytes + 2 * kGroupBytes,
                       kBytes = kBarriers + 64;
};

struct Tile {
  int image, top, left;
};

// The first convolution, of three filter rows by four pixels by four channels, the fourth of each unused.
template <class T>
struct FirstConv {
  uint32_t filters, table;
  uint32_t a[3][3][4];

  // Lane t of four loads pixel t whole, so the filters' columns are put in that order.
  DEVICE void prepare(const Arguments& p) {
    for (int i = threadIdx.x; i < 64 * 24; i += kThreads)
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
  DEVICE static bool locate(const Arguments& p, const Tile& tile, int m, int e, int& row, int& column) {
    const int pixel = 64 * m + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * e;
    row = tile.top - 1 + pixel / 10, column = tile.left - 1 + pixel % 10;
    return pixel < kHaloPixels && unsigned(row) < unsigned(p.height) && unsigned(column) < unsigned(p.width);
  }
  DEVICE void fetch(const Arguments& p, const Tile& tile) {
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
  DEVICE void fill(const Arguments& p, const Tile& tile, uint32_t halo) {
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

// The filters were loaded in an order that makes the thread's two channels neighbours.
template <class T>
DEVICE void store_pooled(const Arguments& p, const Tile& tile, const float (&total)[64], const Affine (&affine)[2],
                         int channel) {
  const int height = p.height / 2, width = p.width / 2, column = tile.left / 2 + threadIdx.x % 4;
#pragma unroll
  for (int j = 0; j < kRows / 2; ++j) {
    float best[2];
    uint8_t winner[2] = {};
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      best[e] = affine[e](total[8 * j + 2 * e]);
#pragma unroll
      for (int tap = 1; tap < 4; ++tap) {
        const float value = affine[e](total[8 * j + 2 * e + tap / 2 * 4 + tap % 2]);
        if (value > best[e] || value != value) winner[e] = tap;
        best[e] = maximum(best[e], value);
      }
      if (p.relu && best[e] <= 0) best[e] = 0, winner[e] = kNoWinner;
    }
    if (tile.top / 2 + j >= height || column >= width) continue;
    const int64_t pixel = (tile.image * height + tile.top / 2 + j) * width + column;
    *reinterpret_cast<uint32_t*>(static_cast<T*>(p.out) + pixel * p.out_pitch + channel) = pack<T>(best[0], best[1]);
    if (p.winners) *reinterpret_cast<uchar2*>(p.winners + pixel * p.outputs + channel) = {winner[0], winner[1]};
  }
}

template <class T, int SLABS, Mode MODE>
__global__ __launch_bounds__(kThreads, 1) void halo_conv(const __grid_constant__ CUtensorMap x,
                                                         const __grid_constant__ CUtensorMap weight,
                                                         const __grid_constant__ CUtensorMap out,
                                                         const __grid_constant__ CUtensorMap saved,
                                                         const Arguments arguments) {
  using L = Layout<SLABS>;
  constexpr bool kPools = MODE == kPool || MODE == kFromImage;
  Arguments p = arguments;
  if (MODE == kFromImage) p.winners = nullptr;
  const int group = warp_index() / 4, lane = threadIdx.x % 32;
  const bool leads = threadIdx.x % 128 == 0;
  const uint32_t base = shared_base(), halos = base + L::kWeightBytes + group * L::kGroupBytes,
                 staging = halos + L::kStages * kHaloBytes;
  const uint32_t loaded = base + L::kBarriers, full = loaded + 8 + group * 24, saved_full = full + 16;
  const int groups = p.outputs / 64, first_channel = blockIdx.x % groups * 64, worker = blockIdx.x / groups * 2 + group,
            workers = 2 * p.splits;
  const int across = (int(p.width) + 7) / 8, down = (int(p.height) + kRows - 1) / kRows,
            tiles = int(p.batch) * down * across;
  const auto tile_at = [&](int index) {
    const unsigned i = p.backwards ? tiles - 1 - index : index, line = i / across;
    return Tile{int(line / down), int(line % down * kRows), int(i % across * 8)};
  };
  // Load n is one slab of 64 channels of the worker's tile n / SLABS.
  const auto load = [&](int n) {
    if (MODE == kFromImage || !leads || worker + n / SLABS * workers >= tiles) return;
    const Tile tile = tile_at(worker + n / SLABS * workers);
    const int stage = n % L::kStages;
    barrier_expect(full + 8 * stage, kHaloPixels * 128);
    tma_load(halos + stage * kHaloBytes, x, full + 8 * stage, n % SLABS * 64, tile.left - 1, tile.top - 1, tile.image);
  };
  if (threadIdx.x == 0) {
    for (int i = 0; i < 7; ++i) barrier_init(loaded + 8 * i, 1);
    publish_shared();
  }
  __syncthreads();
  await_inputs();

  if (threadIdx.x == 0) {
    barrier_expect(loaded, L::kWeightBytes);
    for (int i = 0; i < 9 * SLABS; ++i) tma_load(base + i * 8192, weight, loaded, i * 64, 0, 0, first_channel / 16);
  }
  for (int n = 0; n < L::kStages; ++n) load(n);
  const int channel = first_channel + threadIdx.x % 128 / 32 * 16 + lane / 4 * (kPools ? 2 : 1), step = kPools ? 1 : 8;
  Affine affine[2];
#pragma unroll
  for (int e = 0; e < 2; ++e)
    affine[e] = Affine::load(p.affine, channel + e * step, p.outputs)
                    .after_bias(static_cast<const T*>(p.bias), channel + e * step);
  FirstConv<T> first{base + L::kWeightBytes + kHaloBytes, base + L::kWeightBytes + kHaloBytes + 8192};
  if constexpr (MODE == kFromImage) {
    first.prepare(p);
    if (worker < tiles) first.fetch(p, tile_at(worker));
  }
  Moments<2> moments;
  Sums sums[2];
  barrier_wait(loaded, 0);

  for (int index = worker, turn = 0; index < tiles; index += workers, ++turn) {
    const Tile tile = tile_at(index);
    if (!kPools && leads) {
      await_store_reads();
      if (MODE == kGradient && p.saved)
        barrier_expect(saved_full, kOutBytes),
            tma_load(staging, saved, saved_full, first_channel, tile.left, tile.top, tile.image);
    }
    float total[64];
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      const int n = turn * SLABS + slab, stage = MODE == kFromImage ? 0 : n % L::kStages;
      if constexpr (MODE == kFromImage) {
        first.fill(p, tile, halos);
        sync_threads(1 + group, 128);
        if (index + workers < tiles) first.fetch(p, tile_at(index + workers));
      } else {
        __syncwarp();
        barrier_wait(full + 8 * stage, n / L::kStages & 1);
      }
      if (slab == 0) clear(total);
      const uint64_t filters = matrix(base + slab * 8192), pixels = matrix(halos + stage * kHaloBytes, 1280);
      begin_products();
#pragma unroll
      for (int k = 0; k < 36; ++k) {
        const int tap = k / 4;
        multiply<T>(total, advance(filters, tap * SLABS * 8192 + k % 4 * 32),
                    advance(pixels, (tap / 3 * 10 + tap % 3) * 128 + k % 4 * 32));
      }
      commit_products(), await_products<0>(), pin(total);
      sync_threads(1 + group, 128);
      load(n + L::kStages);
    }
    if (kPools) {
      store_pooled<T>(p, tile, total, affine, channel);
      continue;
    }
    __syncwarp();
    if (MODE == kGradient && p.saved) barrier_wait(saved_full, turn & 1);
    const int columns = int(p.width) - tile.left - lane % 4 * 2, rows = int(p.height) - tile.top;
    const float least = p.relu ? 0.f : -INFINITY;
#pragma unroll
    for (int k = 0; k < kRows / 2; ++k) {
      uint32_t block[4] = {};
      if (MODE == kGradient && p.saved) load_matrices<true>(block, transposed_block(staging, k));
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const float2 value{total[8 * k + 2 * r], total[8 * k + 2 * r + 1]};
        const bool inside = 2 * k + r / 2 < rows;
        if constexpr (MODE == kGradient)
          block[r] =
              sums[r % 2].send_back<T>({inside && columns > 0 ? value.x : 0.f, inside && columns > 1 ? value.y : 0.f},
                                       block[r], affine[r % 2], p.relu, 0);
        else
          block[r] = pack<T>(maximum(affine[r % 2](value.x), least), maximum(affine[r % 2](value.y), least));
      }
      store_matrices<true>(transposed_block(staging, k), block);
#pragma unroll
      for (int j = 0; j < 2 && MODE == kStore && p.partials; ++j) {
        const float2 one = unpack<T>(block[2 * j]), other = unpack<T>(block[2 * j + 1]);
        moments.add({one.x, other.x}, 2 * k + j < rows && columns > 0),
            moments.add({one.y, other.y}, 2 * k + j < rows && columns > 1);
      }
    }
    publish_shared();
    sync_threads(1 + group, 128);
    if (leads) tma_store(out, staging, first_channel, tile.left, tile.top, tile.image);
  }
  if (kPools) return;
  __syncwarp();
  if (MODE == kStore && p.partials) moments.store<1, 4>(p.partials, p.counts, worker, channel, step, p.outputs);
  if (MODE == kGradient && p.partials)
    sums[0].store(p.partials, worker, channel, p.outputs), sums[1].store(p.partials, worker, channel + step, p.outputs);
  if (leads) await_stores();
}

template <class T>
struct Launcher {
  template <int SLABS, Mode MODE>
  static void start(const Arguments& p, cudaStream_t stream) {
    constexpr bool pools = MODE == kPool || MODE == kFromImage;
    const auto image = [&](const void* data, int64_t channels, int64_t pitch, int border) {
      return tile_map(data, {{channels, 1, 64},
                             {p.width, pitch, 8 + border},
                             {p.height, p.width * pitch, kRows + border},
                             {p.batch, p.height * p.width * pitch, 1}});
    };
    const int64_t depth = 9 * 64 * SLABS;
    const auto weight = tile_map(p.weight, {{depth, 1, 64},
                                            {8, (pools ? 2 : 1) * depth, 8},
                                            {2, (pools ? 1 : 8) * depth, 2},
                                            {p.outputs / 16, 16 * depth, 4}});
    launch<halo_conv<T, SLABS, MODE>>(p.outputs / 64 * p.splits, kThreads, Layout<SLABS>::kBytes, stream,
                                      image(MODE == kFromImage ? nullptr : p.x, p.inputs, p.x_pitch, 2), weight,
                                      image(pools ? nullptr : p.out, p.outputs, p.out_pitch, 0),
                                      image(p.saved, p.outputs, p.saved_pitch, 0), p);
  }
  template <int SLABS>
  static void choose(const Arguments& p, cudaStream_t stream) {
    (p.mode == kStore  ? start<SLABS, kStore>
     : p.mode == kPool ? start<SLABS, kPool>
                       : start<SLABS, kGradient>)(p, stream);
  }
  static void run(const Arguments& p, cudaStream_t stream) {
    (p.mode == kFromImage ? start<1, kFromImage> : p.inputs == 64 ? choose<1> : choose<2>)(p, stream);
  }
};

}  // namespace

const NativeKernel kHaloConv = native_kernel<Arguments, Launcher>();

}  // namespace bbkernels
