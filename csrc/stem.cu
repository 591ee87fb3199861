// DenseNet's 7x7 stem of 64 filters on a packed image: with its BN, ReLU and max pool, or bare with statistics.
//
// Two pixels of four channels are 16 bytes, and the stride is two pixels, so a row of the image already is
// the im2col matrix of a filter row, as overlapping plain tiles. The weights stay in registers. A block
// takes items in turn, each a band of rows in a strip of 64 columns.
#include "launch.cuh"
#include "parts.cuh"

namespace bbkernels {
namespace {

struct Arguments {
  int64_t bfloat16;
  const void* image;
  int64_t image_height, image_width;
  const void* weight;   // [64, 7, 8, 4]
  const float* affine;  // present if the result is pooled
  void* out;
  int64_t out_pitch;
  float *partials, *counts;      // a row for each block
  int64_t batch, height, width;  // of the convolution's result
  int64_t band, blocks;          // rows of `out` in an item
};

constexpr int kThreads = 128, kMostRows = 15, kChunks = 67, kCopyBytes = kChunks * 16, kLineBytes = 2 * kCopyBytes;
constexpr int kBytes = (2 * kMostRows + 5) * kLineBytes;

template <class T, bool POOLS>
__global__ __launch_bounds__(kThreads, 3) void stem(const Arguments p) {
  const uint32_t base = shared_base();
  const int lane = threadIdx.x % 32, channel = threadIdx.x / 32 * 16 + lane / 4 * 2;
  const int height = p.height, width = p.width, band = p.band;
  const int out_height = POOLS ? (height + 1) / 2 : height, out_width = POOLS ? (width + 1) / 2 : width;
  constexpr int kOwned = POOLS ? 31 : 64;
  const int strips = (out_width + kOwned - 1) / kOwned, bands = (out_height + band - 1) / band;
  await_inputs();

  // The thread's two rows of the product are neighbouring channels.
  uint32_t filters[14][4];
#pragma unroll
  for (int i = 0; i < 56; ++i)
    filters[i / 4][i % 4] = static_cast<const uint32_t*>(p.weight)[(channel + i % 2) * 112 + i / 2 * 4 + lane % 4];
  const Affine affine[] = {Affine::load(p.affine, channel, 64), Affine::load(p.affine, channel + 1, 64)};
  Moments<2> moments;

  for (int item = blockIdx.x; item < int(p.batch) * bands * strips; item += gridDim.x) {
    const int image = item / (bands * strips), out_top = item / strips % bands * band,
              out_left = item % strips * kOwned;
    const int out_rows = min(band, out_height - out_top);
    const int top = POOLS ? 2 * out_top - 1 : out_top, left = POOLS ? 2 * out_left - 1 : out_left,
              rows = POOLS ? 2 * out_rows + 1 : out_rows;
    __syncthreads();
    for (int i = threadIdx.x; i < (2 * rows + 5) * kChunks; i += kThreads) {
      const int line = 2 * top + i / kChunks, pair = left + i % kChunks;
      const bool inside = unsigned(line) < unsigned(p.image_height) && unsigned(pair) < unsigned(p.image_width / 2);
      const uint4* from = static_cast<const uint4*>(p.image) +
                          (inside ? (image * p.image_height + line) * (p.image_width / 2) + pair : 0);
      // A window ends halfway through its last pair. That comes from a second copy without the odd pixels,
      // or a NaN beside the window would reach the output.
      const uint32_t to = base + i / kChunks * kLineBytes + i % kChunks * 16;
      copy_async(to, from, inside ? 16 : 0), copy_async(to + kCopyBytes, from, inside ? 8 : 0);
    }
    await_copies(), publish_shared();
    __syncthreads();

    uint32_t best[16] = {};  // zero loses to anything that has been through a ReLU
    T* const out = static_cast<T*>(p.out) +
                   ((int64_t(image) * out_height + out_top) * out_width + out_left) * p.out_pitch + channel;
    const auto store = [&](int row, int column, uint32_t pair) {
      if (out_left + column < out_width)
        *reinterpret_cast<uint32_t*>(out + (int64_t(row) * out_width + column) * p.out_pitch) = pair;
    };
    for (int row = 0; row < rows; ++row) {
      float total[32];
      clear(total);
      const uint32_t line = base + 2 * row * kLineBytes;
      const uint64_t halves[] = {matrix<16>(line, 128, 16), matrix<16>(line + 32, 128, kCopyBytes + 16)};
      begin_products();
#pragma unroll
      for (int k = 0; k < 14; ++k) multiply<T>(total, filters[k], advance(halves[k % 2], k / 2 * kLineBytes));
      commit_products(), await_products<0>(), pin(total);

      uint32_t values[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int column = i / 2 * 8 + lane % 4 * 2 + i % 2;
        const float low = total[i / 2 * 4 + i % 2], high = total[i / 2 * 4 + i % 2 + 2];
        const bool inside = unsigned(top + row) < unsigned(height) && unsigned(left + column) < unsigned(width);
        if constexpr (POOLS) {
          values[i] = inside ? pack<T, true>(affine[0](low), affine[1](high)) : 0;
          best[i] = maximum_pair<T>(best[i], values[i]);
        } else {
          values[i] = pack<T>(low, high);
          store(row, column, values[i]);
          const float2 rounded = unpack<T>(values[i]);
          if (p.partials) moments.add({rounded.x, rounded.y}, inside);
        }
      }
      if (POOLS && row % 2 == 0 && row > 0) {
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const uint32_t third =
              __shfl_sync(~0u, lane % 4 == 0 && j < 7 ? best[(2 * j + 2) % 16] : best[2 * j], lane + 1, 4);
          if (4 * j + lane % 4 < kOwned)
            store(row / 2 - 1, 4 * j + lane % 4, maximum_pair<T>(maximum_pair<T>(best[2 * j], best[2 * j + 1]), third));
        }
#pragma unroll
        for (int i = 0; i < 16; ++i) best[i] = values[i];
      }
    }
  }
  if (!POOLS && p.partials) moments.store<1, 4>(p.partials, p.counts, blockIdx.x, channel, 1, 64);
}

template <class T>
struct Launcher {
  static void run(const Arguments& p, cudaStream_t stream) {
    if (p.affine)
      launch<stem<T, true>>(p.blocks, kThreads, kBytes, stream, p);
    else
      launch<stem<T, false>>(p.blocks, kThreads, kBytes, stream, p);
  }
};

}  // namespace

const NativeKernel kStem = native_kernel<Arguments, Launcher>();

}  // namespace bbkernels
