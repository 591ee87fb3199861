// What the two halo-tile 3x3 convolutions share.
//
// A tile is ROWS by 8 pixels. One load of it with its halo serves all nine taps: a tap is only another start
// address, since the swizzle is a function of the address. Pixels are the product's columns, so a pooling
// window lies in one thread.
#pragma once

#include "launch.cuh"
#include "parts.cuh"

namespace bbkernels {

// kFromImage computes the halo tile itself, by a convolution of a packed image, and pools.
enum Mode { kStore, kPool, kGradient, kFromImage };

struct HaloArguments {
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
  float *partials, *counts;               // statistics or sums, a row for each worker
  const void *first_weight, *first_bias;  // [64, 3, 4, 4]
  const float* first_affine;
  int64_t batch, height, width, rows, splits, backwards;
};

constexpr int kStagingBytes = 16 * 8 * 128;
constexpr uint8_t kNoWinner = 255;
template <Mode MODE>
constexpr bool kPools = MODE == kPool || MODE == kFromImage;

struct HaloMaps {
  CUtensorMap x, weight, out, saved;

  // For pooling, the filters load in an order that makes a thread's two channels neighbours.
  HaloMaps(const HaloArguments& p, int filters) {
    const bool pools = p.mode == kPool || p.mode == kFromImage;
    const auto image = [&](const void* data, int64_t channels, int64_t pitch, int border) {
      return tile_map(data, {{channels, 1, 64},
                             {p.width, pitch, 8 + border},
                             {p.height, p.width * pitch, p.rows + border},
                             {p.batch, p.height * p.width * pitch, 1}});
    };
    const int64_t depth = 9 * p.inputs;
    x = image(p.mode == kFromImage ? nullptr : p.x, p.inputs, p.x_pitch, 2);
    weight = tile_map(p.weight, {{depth, 1, 64},
                                 {8, (pools ? 2 : 1) * depth, 8},
                                 {2, (pools ? 1 : 8) * depth, 2},
                                 {p.outputs / 16, 16 * depth, filters / 16}});
    out = image(pools ? nullptr : p.out, p.outputs, p.out_pitch, 0);
    saved = image(p.saved, p.outputs, p.saved_pitch, 0);
  }
};

struct Tile {
  int image, top, left;
};

template <int ROWS>
struct Tiling {
  static constexpr int kHaloPixels = 10 * (ROWS + 2);
  int across, down, count;
  bool backwards;

  DEVICE explicit Tiling(const HaloArguments& p)
      : across((int(p.width) + 7) / 8),
        down((int(p.height) + ROWS - 1) / ROWS),
        count(int(p.batch) * down * across),
        backwards(p.backwards) {}
  DEVICE Tile operator[](int index) const {
    const unsigned i = backwards ? count - 1 - index : index, line = i / across;
    return {int(line / down), int(line % down * ROWS), int(i % across * 8)};
  }
  DEVICE static void load(uint32_t to, const HaloMaps& maps, uint32_t barrier, const Tile& tile, int slab) {
    tma_load(to, maps.x, barrier, 64 * slab, tile.left - 1, tile.top - 1, tile.image);
  }
  // Block k, of 16 channels, of what `tap` sees.
  DEVICE static uint64_t window(uint32_t halo, int tap, int k) {
    return advance(matrix(halo, 1280), (tap / 3 * 10 + tap % 3) * 128 + k * 32);
  }
};

// Finishes a warpgroup's tiles of 64 channels. `staging` holds a tile on its way in or out.
template <class T, int ROWS, Mode MODE>
class Epilogue {
 public:
  DEVICE Epilogue(const HaloArguments& p, const HaloMaps& maps, int first_channel)
      : p(p),
        maps(maps),
        first_channel(first_channel),
        channel(first_channel + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 * (kPools<MODE> ? 2 : 1)) {
#pragma unroll
    for (int e = 0; e < 2; ++e)
      affine[e] = Affine::load(p.affine, channel + e * kStep, p.outputs)
                      .after_bias(static_cast<const T*>(p.bias), channel + e * kStep);
  }

  // Call it before the tile's products. The warpgroup must then synchronize before `finish`.
  DEVICE void prepare(const Tile& tile, uint32_t staging, uint32_t barrier) const {
    if (!kPools<MODE> && leads()) {
      await_store_reads();
      if (MODE == kGradient && p.saved) {
        barrier_expect(barrier, ROWS * 8 * 128);
        tma_load(staging, maps.saved, barrier, first_channel, tile.left, tile.top, tile.image);
      }
    }
    __syncwarp();
  }

  DEVICE void finish(const Tile& tile, const float (&total)[4 * ROWS], uint32_t staging, uint32_t barrier, int turn) {
    if constexpr (kPools<MODE>) {
      pool(tile, total);
    } else {
      if (MODE == kGradient && p.saved) barrier_wait(barrier, turn & 1);
      stage(tile, total, staging);
      publish_shared();
      sync_threads(1 + threadIdx.x / 128, 128);
      if (leads()) tma_store(maps.out, staging, first_channel, tile.left, tile.top, tile.image);
      __syncwarp();
    }
  }

  DEVICE void close(int row) {
    if (MODE == kStore && p.partials) moments.store<1, 4>(p.partials, p.counts, row, channel, kStep, p.outputs);
    for (int e = 0; e < 2 && MODE == kGradient && p.partials; ++e)
      sums[e].store(p.partials, row, channel + e * kStep, p.outputs);
    if (leads()) await_stores();
  }

 private:
  static constexpr int kStep = kPools<MODE> ? 1 : 8;  // between the thread's two channels
  DEVICE static bool leads() { return threadIdx.x % 128 == 0; }

  DEVICE void pool(const Tile& tile, const float (&total)[4 * ROWS]) const {
    const int height = p.height / 2, width = p.width / 2, column = tile.left / 2 + threadIdx.x % 4;
#pragma unroll
    for (int j = 0; j < ROWS / 2; ++j) {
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
      if (MODE == kPool && p.winners)
        *reinterpret_cast<uchar2*>(p.winners + pixel * p.outputs + channel) = {winner[0], winner[1]};
    }
  }

  DEVICE void stage(const Tile& tile, const float (&total)[4 * ROWS], uint32_t staging) {
    const int columns = int(p.width) - tile.left - threadIdx.x % 4 * 2, rows = int(p.height) - tile.top;
    const float least = p.relu ? 0.f : -INFINITY;
#pragma unroll
    for (int k = 0; k < ROWS / 2; ++k) {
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
        moments.add({one.x, other.x}, 2 * k + j < rows && columns > 0);
        moments.add({one.y, other.y}, 2 * k + j < rows && columns > 1);
      }
    }
  }

  const HaloArguments& p;
  const HaloMaps& maps;
  const int first_channel, channel;
  Affine affine[2];
  Moments<2> moments;
  Sums sums[2];
};

}  // namespace bbkernels
