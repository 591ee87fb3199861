// The backward pass of a dense layer's BN-ReLU-conv: input gradient, weight gradient and BN sums from one
// read of the input. The 1x1 has 128 outputs and can correct its gradient on the way in; the 3x3 has 32.
//
// A block owns 128 input channels, 64 to a warpgroup, and every `splits`-th tile of 64 pixels. Channels are
// the rows of every product, so one transposed load of x serves the mask, the sums and the weight gradient.
#include "launch.cuh"
#include "parts.cuh"

namespace bbkernels {
namespace {

struct Arguments {
  int64_t bfloat16, taps;
  const void* gradient;
  int64_t gradient_pitch;
  const void* y;  // with `correction`, the gradient is gradient + slope * y + offset
  int64_t y_pitch;
  const float* correction;
  int64_t salt;
  const void* weight;  // [channels, taps, outputs]
  const void* x;
  int64_t x_pitch, channels;
  const float* affine;
  void* out;
  int64_t out_pitch, accumulate;
  float *sums, *partials;  // a row for each split
  int64_t batch, height, width, splits, backwards;
};

constexpr int kPixels = 64, kThreads = 384, kHalfBytes = kPixels * 128;

// The gradient's im2col matrix lies in kTiles tiles with rows of kRow bytes.
template <int TAPS>
struct Layout {
  static constexpr int kRow = TAPS == 1 ? 128 : 64, kTiles = TAPS == 1 ? 2 : 9, kTileBytes = kPixels * kRow;
  static constexpr int kColumns = kTiles * kRow / 2, kParts = TAPS == 1 ? 1 : 3;
  // The 1x1 also stages y and the input gradient so far. The 3x3 writes its result over x.
  using Gradients = Ring<TAPS == 1 ? 3 : 2, (TAPS == 1 ? 2 : 1) * kTiles * kTileBytes>;
  using Features = Ring<TAPS == 1 ? 3 : 5, (TAPS == 1 ? 4 : 2) * kHalfBytes>;
  static constexpr int kResult = TAPS == 1 ? 2 * kHalfBytes : 0, kWeightBytes = 128 * kColumns * 2;
  static constexpr int kFeatures = Gradients::kBytes, kWeight = kFeatures + Features::kBytes,
                       kBarriers = kWeight + kWeightBytes;
  static constexpr int kLoaded = kBarriers + Gradients::kBarrierBytes + Features::kBarrierBytes, kBytes = kLoaded + 8;
};

// Rounds up or down with odds that keep the mean. The correction is often under half a unit.
template <class T>
DEVICE uint32_t round_stochastically(float low, float high, uint32_t index) {
  uint32_t noise = index * 0x9E3779B1;
  noise = (noise ^ noise >> 15) * 0x85EBCA77;
  const auto dither = [](float value, uint32_t bits) {
    // For float16 the factor lines its subnormals up with float32's.
    const float rounded =
        kIsBfloat16<T> ? __uint_as_float(__float_as_uint(value) + bits & 0xFFFF0000)
                       : __uint_as_float(__float_as_uint(value * 0x1p-112f) + (bits >> 3) & 0xFFFFE000) * 0x1p112f;
    return value == value ? rounded : value;
  };
  return pack<T>(dither(low, noise & 0xFFFF), dither(high, noise >> 16));
}

// Corrects a staged gradient in place. `terms` holds the slopes and offsets of this thread's eight channels.
template <class T>
DEVICE void correct(uint32_t stage, const float4 (&terms)[4], int first, int pixels, uint32_t salt) {
  const int chunk = threadIdx.x % 16;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x / 16 + 16 * i;
    const uint32_t at = stage + chunk / 8 * kHalfBytes + swizzled(row, chunk % 8);
    const uint4 g = shared<uint4>(at), y = shared<uint4>(at + 2 * kHalfBytes);
    const auto pair = [&](uint32_t g_pair, uint32_t y_pair, int j) {
      const float2 g = unpack<T>(g_pair), y = unpack<T>(y_pair);
      return round_stochastically<T>(g.x + fmaf(y.x, terms[j].x, terms[j].y), g.y + fmaf(y.y, terms[j].z, terms[j].w),
                                     salt + uint32_t(first + row) * 64 + chunk * 4 + j);
    };
    if (first + row < pixels)
      shared<uint4>(at) = {pair(g.x, y.x, 0), pair(g.y, y.y, 1), pair(g.z, y.z, 2), pair(g.w, y.w, 3)};
  }
  publish_shared();
  sync_threads(1, 256);
}

template <class T, int TAPS, bool WEIGHT>
__global__ __launch_bounds__(kThreads, 1) void dense_backward(const __grid_constant__ CUtensorMap gradient,
                                                              const __grid_constant__ CUtensorMap y,
                                                              const __grid_constant__ CUtensorMap weight,
                                                              const __grid_constant__ CUtensorMap x,
                                                              const __grid_constant__ CUtensorMap out,
                                                              const Arguments p) {
  using L = Layout<TAPS>;
  const uint32_t base = shared_base(), loaded = base + L::kLoaded;
  typename L::Gradients gradients{base, base + L::kBarriers};
  typename L::Features features{base + L::kFeatures, base + L::kBarriers + L::Gradients::kBarrierBytes};
  const int warp = warp_index(), lane = threadIdx.x % 32;
  const int channels = p.channels, across = (channels + 127) / 128, splits = p.splits;
  const int split = blockIdx.x / across, first_channel = blockIdx.x % across * 128;
  const int pixels = p.batch * p.height * p.width, tiles = (pixels + kPixels - 1) / kPixels;
  const auto first_pixel = [&](int tile) { return (p.backwards ? tiles - 1 - tile : tile) * kPixels; };
  if (threadIdx.x == 0) gradients.init(), features.init(), barrier_init(loaded, 1), publish_shared();
  __syncthreads();
  await_inputs();

  if (warp >= 8) {
    give_registers<24>();
    if (warp == 8 && lane == 0) {
      barrier_expect(loaded, L::kWeightBytes);
      for (int i = 0; i < L::kTiles; ++i)
        tma_load(base + L::kWeight + i * 128 * L::kRow, weight, loaded, i * L::kRow / 2, first_channel);
      for (int tile = split; tile < tiles; tile += splits, gradients.next()) {
        const int first = first_pixel(tile), line = first / int(p.width), column = first % int(p.width);
        const int image = line / int(p.height), row = line % int(p.height);
        gradients.await_empty();
        barrier_expect(gradients.full(), (p.correction ? 2 : 1) * L::kTiles * L::kTileBytes);
        for (int i = 0; i < L::kTiles; ++i) {
          const uint32_t to = gradients.buffer() + i * L::kTileBytes;
          if (TAPS == 9)
            tma_load_tap(to, gradient, gradients.full(), column, row, image, i);
          else
            tma_load(to, gradient, gradients.full(), 64 * i, first);
          if (p.correction) tma_load(to + 2 * kHalfBytes, y, gradients.full(), 64 * i, first);
        }
      }
    } else if (warp == 9 && lane == 0) {
      // A stage is refilled once the result that the warpgroups left in it has been stored.
      constexpr int stages = L::Features::kBarrierBytes / 16;
      const int halves = channels - first_channel > 64 ? 2 : 1;
      for (int tile = split; tile < tiles + stages * splits; tile += splits, features.next()) {
        if (tile >= stages * splits) {
          features.await_empty();
          for (int i = 0; i < halves; ++i)
            tma_store(out, features.buffer() + L::kResult + i * kHalfBytes, first_channel + 64 * i,
                      first_pixel(tile - stages * splits));
          await_store_reads();
        }
        if (tile >= tiles) continue;
        barrier_expect(features.full(), (p.accumulate ? 2 : 1) * halves * kHalfBytes);
        for (int i = 0; i < halves; ++i) {
          const uint32_t to = features.buffer() + i * kHalfBytes;
          tma_load(to, x, features.full(), first_channel + 64 * i, first_pixel(tile));
          if (p.accumulate) tma_load(to + L::kResult, out, features.full(), first_channel + 64 * i, first_pixel(tile));
        }
      }
      await_stores();
    }
  } else {
    take_registers<240>();
    const int group = warp / 4, channel = first_channel + 16 * warp + lane / 4;
    const bool idle = first_channel + 64 * group >= channels;
    const Affine affine[] = {Affine::load(p.affine, channel, channels), Affine::load(p.affine, channel + 8, channels)};
    float4 terms[4];
    if (TAPS == 1 && p.correction) {
#pragma unroll
      for (int j = 0; j < 4; ++j) terms[j] = reinterpret_cast<const float4*>(p.correction)[threadIdx.x % 16 * 4 + j];
    }
    float total[L::kParts][L::kColumns / L::kParts / 2] = {};
    Sums sums[2];
    barrier_wait(loaded, 0);
    for (int tile = split; tile < tiles; tile += splits) {
      gradients.await_full();
      if (TAPS == 1 && p.correction) correct<T>(gradients.buffer(), terms, first_pixel(tile), pixels, p.salt);
      if (idle) {
        features.await_full(), features.release(), gradients.release();
        continue;
      }
      float back[32];
      clear(back);
      const uint64_t filters = matrix<L::kRow>(base + L::kWeight + group * 64 * L::kRow),
                     columns = matrix<L::kRow>(gradients.buffer());
      begin_products();
#pragma unroll
      for (int k = 0; k < L::kColumns / 16; ++k) {
        const int i = k / (L::kRow / 32), within = k % (L::kRow / 32) * 32;
        multiply<T>(back, advance(filters, i * 128 * L::kRow + within), advance(columns, i * L::kTileBytes + within));
      }
      commit_products();

      uint32_t active[4][4];
      features.await_full();
      const uint32_t half = features.buffer() + group * kHalfBytes;
      if constexpr (WEIGHT) {
#pragma unroll
        for (int k = 0; k < 4; ++k) load_matrices<true>(active[k], transposed_block(half, k));
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const float2 value = unpack<T>(active[i / 4][i % 4]);
          active[i / 4][i % 4] = pack<T, true>(affine[i % 2](value.x), affine[i % 2](value.y));
        }
        const uint64_t rows = matrix<L::kRow>(gradients.buffer(), 8 * L::kRow, L::kTileBytes);
        pin(active), begin_products();
#pragma unroll
        for (int k = 0; k < 4; ++k) {
#pragma unroll
          for (int part = 0; part < L::kParts; ++part)
            multiply<T, true>(total[part], active[k], advance(rows, part * 3 * L::kTileBytes + k * 16 * L::kRow));
        }
        commit_products();
      }
      await_products<WEIGHT ? 1 : 0>(), pin(back);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        uint32_t saved[4], block[4] = {};
        load_matrices<true>(saved, transposed_block(half, k));  // again, as the 3x3 has no registers to spare
        if (TAPS == 1 && p.accumulate) load_matrices<true>(block, transposed_block(half + L::kResult, k));
#pragma unroll
        for (int r = 0; r < 4; ++r)
          block[r] = sums[r % 2].send_back<T>({back[8 * k + 2 * r], back[8 * k + 2 * r + 1]}, saved[r], affine[r % 2],
                                              true, block[r]);
        store_matrices<true>(transposed_block(half + L::kResult, k), block);
      }
      publish_shared();
      features.release();
      await_products<0>();
      gradients.release();
    }
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      if (p.sums) sums[e].store(p.sums, split, channel + 8 * e, channels);
      if (!WEIGHT || channel + 8 * e >= channels) continue;
      float* row = p.partials + (int64_t(split) * channels + channel + 8 * e) * L::kColumns + lane % 4 * 2;
#pragma unroll
      for (int j = 0; j < L::kColumns / 8; ++j) {
        constexpr int blocks = L::kColumns / 8 / L::kParts;
        *reinterpret_cast<float2*>(row + 8 * j) = {total[j / blocks][j % blocks * 4 + 2 * e],
                                                   total[j / blocks][j % blocks * 4 + 2 * e + 1]};
      }
    }
  }
}

template <class T>
struct Launcher {
  template <int TAPS, bool WEIGHT>
  static void start(const Arguments& p, cudaStream_t stream) {
    using L = Layout<TAPS>;
    const int64_t pixels = p.batch * p.height * p.width;
    const auto gradient = TAPS == 1 ? matrix_map(p.gradient, pixels, 128, p.gradient_pitch, kPixels)
                                    : tap_map(p.gradient, p.batch, p.height, p.width, p.gradient_pitch, kPixels);
    launch<dense_backward<T, TAPS, WEIGHT>>(
        (p.channels + 127) / 128 * p.splits, kThreads, L::kBytes, stream, gradient,
        matrix_map(p.y, pixels, 128, p.y_pitch, kPixels),
        matrix_map(p.weight, p.channels, L::kColumns, L::kColumns, 128, L::kRow / 2),
        matrix_map(p.x, pixels, p.channels, p.x_pitch, kPixels),
        matrix_map(p.out, pixels, p.channels, p.out_pitch, kPixels), p);
  }
  static void run(const Arguments& p, cudaStream_t stream) {
    if (p.taps == 1)
      (p.partials ? start<1, true> : start<1, false>)(p, stream);
    else
      (p.partials ? start<9, true> : start<9, false>)(p, stream);
  }
};

}  // namespace

const NativeKernel kDenseBackward = native_kernel<Arguments, Launcher>();

}  // namespace bbkernels
