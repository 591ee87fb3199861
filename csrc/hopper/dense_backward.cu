// The backward pass of a dense layer's BN-ReLU-conv: input gradient, weight gradient and BN sums from one read of the
// input. The 1x1 has 128 outputs and can correct its gradient on the way in; the 3x3 has 32.
//
// A block owns 128 input channels and every `splits`-th tile of 64 pixels. Channels are the rows of every product, so
// one transposed load of x serves the mask, the sums and the weight gradient.
//
// Warps 0-7 are two consumer warpgroups, each with one slab of 64 channels. In the third warpgroup, one lane of warp 8
// loads the weight and the gradient, and one lane of warp 9 loads x and stores the result.
#include "../common/epilogues.cuh"
#include "../common/launch.cuh"
#include "../common/pipeline.cuh"
#include "../common/registration.h"
#include "../common/tensor_maps.h"

namespace bbkernels {
namespace {

#define FIELDS(FIELD)                                                                                   \
  FIELD(int64_t, bfloat16)                                                                              \
  FIELD(int64_t, taps)           /* 1 or 9 */                                                           \
  FIELD(const void*, gradient)   /* of the convolution's result, [pixels, outputs] */                   \
  FIELD(int64_t, gradient_pitch) /* elements from one pixel to the next */                              \
  FIELD(const void*, y)          /* with `correction`, the gradient is gradient + slope * y + offset */ \
  FIELD(int64_t, y_pitch)                                                                               \
  FIELD(const float*, correction) /* [128, 2] slopes and offsets, for the 1x1 only; or null */          \
  FIELD(int64_t, salt)            /* seeds the correction's stochastic rounding */                      \
  FIELD(const void*, weight)      /* [channels, taps, outputs] */                                       \
  FIELD(const void*, x)           /* [pixels, channels] */                                              \
  FIELD(int64_t, x_pitch)                                                                               \
  FIELD(int64_t, channels)                                                                              \
  FIELD(const float*, affine) /* of x */                                                                \
  FIELD(int64_t, affine_pitch)                                                                          \
  FIELD(void*, out) /* the gradient of x */                                                             \
  FIELD(int64_t, out_pitch)                                                                             \
  FIELD(int64_t, accumulate) /* whether to add to `out`, for the 1x1 only */                            \
  FIELD(float*, sums)        /* BN's sums, a row for each split; or null */                             \
  FIELD(float*, partials)    /* the weight's gradient, a row for each split; or null */                 \
  FIELD(int64_t, batch)                                                                                 \
  FIELD(int64_t, height)                                                                                \
  FIELD(int64_t, width)                                                                                 \
  FIELD(int64_t, splits)    /* how many blocks share the pixels of the same channels */                 \
  FIELD(int64_t, backwards) /* whether to take the last tile first */
DECLARE_ARGUMENTS(FIELDS);

constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;
constexpr int kGradientWarp = kConsumerWarps;
constexpr int kFeatureWarp = kConsumerWarps + 1;
constexpr int kBlockChannels = 2 * kSlabChannels;
constexpr int kTilePixels = 64;
constexpr int kSlabBytes = kTilePixels * kRowBytes;
constexpr int kOutputsOf1x1 = 128;
constexpr int kOutputsOf3x3 = 32;
constexpr int kStageY = kTilePixels * kOutputsOf1x1 * kElementBytes;  // where y follows the 1x1's gradient

// Every thread starts with an equal share of the registers, in multiples of eight. The producers then give theirs up.
constexpr int kInitialRegisters = kRegistersPerSm / kThreads / 8 * 8;
constexpr int kProducerRegisters = 24;
constexpr int kConsumerRegisters = 240;
static_assert(kProducerRegisters * kWarpgroupThreads + kConsumerRegisters * kConsumerThreads <=
              kInitialRegisters * kThreads);

// The gradient's im2col matrix is [pixels, kColumns]. It and the weight are cut by columns into panels: two of 64
// outputs for the 1x1, and one for each tap of the 3x3. Shared memory:
//
//                   1x1                                              3x3
//   0               3 stages of | gradient 2 x 8 KB | y 2 x 8 KB |   2 stages of | gradient 9 x 4 KB |
//   kFeatures       3 stages of | x 2 x 8 KB | out 2 x 8 KB |        5 stages of | x, then out over it, 2 x 8 KB |
//   kWeight         2 panels of [128, 64], 32 KB                     9 panels of [128, 32], 72 KB
//   kBarriers       the two pipelines' mbarriers
//   kWeightBarrier  the weight's mbarrier
template <int TAPS>
struct Layout {
  static constexpr bool kIs1x1 = TAPS == 1;
  static constexpr int kColumns = kIs1x1 ? kOutputsOf1x1 : TAPS * kOutputsOf3x3;
  static constexpr int kPanelColumns = kIs1x1 ? kSlabChannels : kOutputsOf3x3;
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kPanelRowBytes = kPanelColumns * kElementBytes;
  static constexpr int kGradientPanelBytes = kTilePixels * kPanelRowBytes;
  static constexpr int kGradientBytes = kPanels * kGradientPanelBytes;
  static constexpr int kWeightPanelBytes = kBlockChannels * kPanelRowBytes;
  static constexpr int kWeightBytes = kPanels * kWeightPanelBytes;

  // The weight's gradient has an accumulator for each filter row.
  static constexpr int kFilterRows = kIs1x1 ? 1 : 3;
  static constexpr int kFilterRowColumns = kColumns / kFilterRows;
  static constexpr int kFilterRowBytes = kGradientBytes / kFilterRows;

  static constexpr int kStageOut = kIs1x1 ? 2 * kSlabBytes : 0;
  using GradientPipeline = std::conditional_t<kIs1x1, Pipeline<3, 2 * kGradientBytes>, Pipeline<2, kGradientBytes>>;
  using FeaturePipeline = Pipeline<kIs1x1 ? 3 : 5, kStageOut + 2 * kSlabBytes>;

  static constexpr int kFeatures = GradientPipeline::kBytes;
  static constexpr int kWeight = kFeatures + FeaturePipeline::kBytes;
  static constexpr int kBarriers = kWeight + kWeightBytes;
  static constexpr int kFeatureBarriers = kBarriers + GradientPipeline::kBarrierBytes;
  static constexpr int kWeightBarrier = kFeatureBarriers + FeaturePipeline::kBarrierBytes;
  static constexpr int kSharedBytes = kWeightBarrier + kMbarrierBytes;

  static_assert(kSharedBytes <= kMaxSharedBytes);
  static_assert(kFeatures % kSwizzleAlignment == 0 && kSlabBytes % kSwizzleAlignment == 0);
  static_assert(kWeight % kSwizzleAlignment == 0 && kWeightPanelBytes % kSwizzleAlignment == 0);
  static_assert(kGradientPanelBytes % kSwizzleAlignment == 0);
  static_assert(kBarriers % kMbarrierBytes == 0);
  static_assert(kColumns / 2 + kTilePixels / 2 < kConsumerRegisters, "both gradients' accumulators stay in registers");
};

// Rounds to T's precision: adds 16 bits of `noise` below the last bit that T keeps, and truncates.
template <class T>
DEVICE float add_noise_and_truncate(float value, uint32_t noise) {
  float rounded;
  if constexpr (kIsBfloat16<T>) {
    constexpr uint32_t kKeptBits = 0xFFFF0000;
    rounded = __uint_as_float((__float_as_uint(value) + noise) & kKeptBits);
  } else {
    // float16 drops 13 bits, not 16. Scaling by the difference of the biases lines its subnormals up with float32's.
    constexpr uint32_t kKeptBits = 0xFFFFE000;
    const float scaled = value * 0x1p-112f;
    const uint32_t truncated = (__float_as_uint(scaled) + (noise >> 3)) & kKeptBits;
    rounded = __uint_as_float(truncated) * 0x1p112f;
  }
  const bool is_number = value == value;
  return is_number ? rounded : value;
}

// Rounds up or down with odds that keep the mean. The correction is often under half a unit in the last place.
template <class T>
DEVICE uint32_t pack_stochastically(float low, float high, uint32_t seed) {
  // A multiply, xorshift, multiply hash, with xxHash32's first two primes.
  uint32_t noise = seed * 0x9E3779B1;
  noise ^= noise >> 15;
  noise *= 0x85EBCA77;
  return pack<T>(add_noise_and_truncate<T>(low, noise & 0xFFFF), add_noise_and_truncate<T>(high, noise >> 16));
}

// A thread corrects one chunk, eight channels, of every 16th pixel of the 1x1's gradient.
constexpr int kChunksPerPixel = kOutputsOf1x1 * kElementBytes / kChunkBytes;
constexpr int kPixelsPerPass = kConsumerThreads / kChunksPerPixel;

// Corrects a stage's gradient in place. `terms[j]` is (slope, offset) of each of the thread's pair j of channels.
template <class T>
DEVICE void correct_gradient(uint32_t stage, const float4 (&terms)[4], int first_pixel, int pixels, uint32_t salt) {
  const int chunk = threadIdx.x % kChunksPerPixel;
#pragma unroll
  for (int pass = 0; pass < kTilePixels / kPixelsPerPass; ++pass) {
    const int row = threadIdx.x / kChunksPerPixel + kPixelsPerPass * pass;
    const uint32_t address = stage + chunk / 8 * kSlabBytes + swizzled(row, chunk % 8);
    const uint4 g_pairs = shared<uint4>(address);
    const uint4 y_pairs = shared<uint4>(address + kStageY);
    const auto correct = [&](uint32_t g_pair, uint32_t y_pair, int j) {
      const float2 g = unpack<T>(g_pair);
      const float2 y = unpack<T>(y_pair);
      const float low = g.x + fmaf(y.x, terms[j].x, terms[j].y);
      const float high = g.y + fmaf(y.y, terms[j].z, terms[j].w);
      const uint32_t seed = salt + uint32_t(first_pixel + row) * (kOutputsOf1x1 / 2) + chunk * 4 + j;
      return pack_stochastically<T>(low, high, seed);
    };
    if (first_pixel + row < pixels) {
      uint4 corrected;
      corrected.x = correct(g_pairs.x, y_pairs.x, 0);
      corrected.y = correct(g_pairs.y, y_pairs.y, 1);
      corrected.z = correct(g_pairs.z, y_pairs.z, 2);
      corrected.w = correct(g_pairs.w, y_pairs.w, 3);
      shared<uint4>(address) = corrected;
    }
  }
  fence_proxy_async();
  sync_consumers();
}

template <class T, int TAPS, bool WEIGHT_GRADIENT>
__global__ __launch_bounds__(kThreads, 1) void dense_backward(const __grid_constant__ CUtensorMap gradient,
                                                              const __grid_constant__ CUtensorMap y,
                                                              const __grid_constant__ CUtensorMap weight,
                                                              const __grid_constant__ CUtensorMap x,
                                                              const __grid_constant__ CUtensorMap out,
                                                              const Arguments args) {
  // ---- Set up
  using L = Layout<TAPS>;
  const uint32_t base = shared_base();
  const uint32_t weight_barrier = base + L::kWeightBarrier;
  typename L::GradientPipeline gradients{base, base + L::kBarriers};
  typename L::FeaturePipeline features{base + L::kFeatures, base + L::kFeatureBarriers};
  const int warp = warp_index();
  const int lane = threadIdx.x % kWarpThreads;
  const int channels = args.channels;
  const int channel_blocks = (channels + kBlockChannels - 1) / kBlockChannels;
  const int splits = args.splits;
  const int split = blockIdx.x / channel_blocks;
  const int first_channel = blockIdx.x % channel_blocks * kBlockChannels;
  const int pixels = args.batch * args.height * args.width;
  const int tiles = (pixels + kTilePixels - 1) / kTilePixels;
  const auto first_pixel_of = [&](int tile) { return (args.backwards ? tiles - 1 - tile : tile) * kTilePixels; };
  if (threadIdx.x == 0) {
    gradients.init_barriers();
    features.init_barriers();
    mbarrier_init(weight_barrier, 1);
    fence_proxy_async();
  }
  __syncthreads();
  griddep_wait_and_launch_dependents();

  if (warp >= kConsumerWarps) {
    setmaxnreg_dec<kProducerRegisters>();
    if (warp == kGradientWarp && lane == 0) {
      // ---- First producer: load the weight, and then each tile's gradient
      mbarrier_arrive_expect_tx(weight_barrier, L::kWeightBytes);
      for (int panel = 0; panel < L::kPanels; ++panel) {
        const uint32_t to = base + L::kWeight + panel * L::kWeightPanelBytes;
        tma_load(to, weight, weight_barrier, panel * L::kPanelColumns, first_channel);
      }
      for (int tile = split; tile < tiles; tile += splits, gradients.advance()) {
        const int first_pixel = first_pixel_of(tile);
        const int line = first_pixel / int(args.width);
        const int column = first_pixel % int(args.width);
        const int image = line / int(args.height);
        const int row = line % int(args.height);
        gradients.wait_empty();
        const int tensors = args.correction ? 2 : 1;
        mbarrier_arrive_expect_tx(gradients.full_barrier(), tensors * L::kGradientBytes);
        for (int panel = 0; panel < L::kPanels; ++panel) {
          const uint32_t to = gradients.buffer() + panel * L::kGradientPanelBytes;
          if (L::kIs1x1) {
            tma_load(to, gradient, gradients.full_barrier(), kSlabChannels * panel, first_pixel);
          } else {
            tma_load_im2col(to, gradient, gradients.full_barrier(), column, row, image, /*tap=*/panel);
          }
          if (args.correction) {
            tma_load(to + kStageY, y, gradients.full_barrier(), kSlabChannels * panel, first_pixel);
          }
        }
      }
    } else if (warp == kFeatureWarp && lane == 0) {
      // ---- Second producer: store the result that the consumers left in a stage, and then refill it. The stores run
      // one trip round the ring behind the loads.
      constexpr int kStages = L::FeaturePipeline::kStages;
      const int slabs = channels - first_channel > kSlabChannels ? 2 : 1;
      for (int tile = split; tile < tiles + kStages * splits; tile += splits, features.advance()) {
        if (tile >= kStages * splits) {
          features.wait_empty();
          for (int slab = 0; slab < slabs; ++slab) {
            const uint32_t from = features.buffer() + L::kStageOut + slab * kSlabBytes;
            tma_store(out, from, first_channel + kSlabChannels * slab, first_pixel_of(tile - kStages * splits));
          }
          tma_store_wait_read();
        }
        if (tile >= tiles) continue;
        const int tensors = args.accumulate ? 2 : 1;
        mbarrier_arrive_expect_tx(features.full_barrier(), tensors * slabs * kSlabBytes);
        for (int slab = 0; slab < slabs; ++slab) {
          const uint32_t to = features.buffer() + slab * kSlabBytes;
          const int channel = first_channel + kSlabChannels * slab;
          tma_load(to, x, features.full_barrier(), channel, first_pixel_of(tile));
          if (args.accumulate) tma_load(to + L::kStageOut, out, features.full_barrier(), channel, first_pixel_of(tile));
        }
      }
      tma_store_wait();
    }
  } else {
    // ---- Consumers. A thread has `channel` and the one eight further on.
    setmaxnreg_inc<kConsumerRegisters>();
    const int warpgroup = warp / kWarpgroupWarps;
    const int channel = first_channel + 16 * warp + lane / 4;
    const bool has_no_channels = first_channel + kSlabChannels * warpgroup >= channels;
    const Affine affine[] = {Affine::load(args.affine, channel, channels, args.affine_pitch),
                             Affine::load(args.affine, channel + 8, channels, args.affine_pitch)};
    float4 terms[4];
    if (L::kIs1x1 && args.correction) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        terms[j] = reinterpret_cast<const float4*>(args.correction)[threadIdx.x % kChunksPerPixel * 4 + j];
      }
    }
    float weight_gradient[L::kFilterRows][L::kFilterRowColumns / 2] = {};
    GradientSums sums[2];
    mbarrier_wait(weight_barrier, 0);

    for (int tile = split; tile < tiles; tile += splits) {
      // ---- Correct the gradient
      gradients.wait_full();
      if (L::kIs1x1 && args.correction) {
        correct_gradient<T>(gradients.buffer(), terms, first_pixel_of(tile), pixels, args.salt);
      }
      if (has_no_channels) {
        features.wait_full();
        features.release();
        gradients.release();
        continue;
      }

      // ---- Start the input's gradient: [channels, pixels] = weight * gradient^T
      float input_gradient[kTilePixels / 2];
      zero_accumulator(input_gradient);
      const uint32_t own_weight = base + L::kWeight + warpgroup * kSlabChannels * L::kPanelRowBytes;
      const uint64_t weight_descriptor = make_descriptor<L::kPanelRowBytes>(own_weight);
      const uint64_t gradient_descriptor = make_descriptor<L::kPanelRowBytes>(gradients.buffer());
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < L::kColumns / kWgmmaK; ++k) {
        constexpr int kWgmmasPerPanel = L::kPanelColumns / kWgmmaK;
        const int panel = k / kWgmmasPerPanel;
        const int offset = k % kWgmmasPerPanel * kWgmmaKBytes;
        const uint64_t a = advance_descriptor(weight_descriptor, panel * L::kWeightPanelBytes + offset);
        const uint64_t b = advance_descriptor(gradient_descriptor, panel * L::kGradientPanelBytes + offset);
        wgmma<T>(input_gradient, a, b);
      }
      wgmma_commit_group();

      // ---- Start the weight's gradient: [channels, columns] += relu(affine(x))^T * gradient
      uint32_t activated[4][4];
      features.wait_full();
      const uint32_t x_slab = features.buffer() + warpgroup * kSlabBytes;
      if constexpr (WEIGHT_GRADIENT) {
#pragma unroll
        for (int k = 0; k < 4; ++k) ldmatrix<kTranspose>(activated[k], transposed_block_address(x_slab, k));
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int k = i / 4;
          const int r = i % 4;
          const float2 value = unpack<T>(activated[k][r]);
          activated[k][r] = pack_relu<T>(affine[r % 2](value.x), affine[r % 2](value.y));
        }
        // A row of this operand continues in the next panel.
        const uint64_t across_panels =
            make_descriptor<L::kPanelRowBytes>(gradients.buffer(), 8 * L::kPanelRowBytes, L::kGradientPanelBytes);
        fence_operand(activated);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < kTilePixels / kWgmmaK; ++k) {
#pragma unroll
          for (int filter_row = 0; filter_row < L::kFilterRows; ++filter_row) {
            const int offset = filter_row * L::kFilterRowBytes + k * kWgmmaK * L::kPanelRowBytes;
            wgmma<T, kTranspose>(weight_gradient[filter_row], activated[k], advance_descriptor(across_panels, offset));
          }
        }
        wgmma_commit_group();
      }

      // ---- While that runs, take the input's gradient through BN-ReLU, and leave it in the stage to be stored
      wgmma_wait_group<WEIGHT_GRADIENT ? 1 : 0>();
      fence_operand(input_gradient);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        uint32_t x_fragment[4];  // loaded again, as the 3x3 has no registers to spare
        uint32_t out_fragment[4] = {};
        ldmatrix<kTranspose>(x_fragment, transposed_block_address(x_slab, k));
        if (L::kIs1x1 && args.accumulate)
          ldmatrix<kTranspose>(out_fragment, transposed_block_address(x_slab + L::kStageOut, k));
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          const float2 g{input_gradient[8 * k + 2 * r], input_gradient[8 * k + 2 * r + 1]};
          out_fragment[r] =
              sums[r % 2].backpropagate<T>(g, x_fragment[r], affine[r % 2], /*relu=*/true, out_fragment[r]);
        }
        stmatrix<kTranspose>(transposed_block_address(x_slab + L::kStageOut, k), out_fragment);
      }
      fence_proxy_async();
      features.release();
      wgmma_wait_group<0>();
      gradients.release();
    }

    // ---- Finish: store this split's sums and weight gradient
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      if (args.sums) sums[e].store(args.sums, split, channel + 8 * e, channels);
      if (!WEIGHT_GRADIENT || channel + 8 * e >= channels) continue;
      float* first_pair = args.partials + (int64_t(split) * channels + channel + 8 * e) * L::kColumns + lane % 4 * 2;
#pragma unroll
      for (int j = 0; j < L::kColumns / 8; ++j) {
        constexpr int kPairsPerFilterRow = L::kFilterRowColumns / 8;
        const auto& accumulator = weight_gradient[j / kPairsPerFilterRow];
        const int index = j % kPairsPerFilterRow * 4 + 2 * e;
        *reinterpret_cast<float2*>(first_pair + 8 * j) = {accumulator[index], accumulator[index + 1]};
      }
    }
  }
}

template <class T>
struct Launcher {
  template <int TAPS>
  static void launch_variant(const Arguments& args, cudaStream_t stream) {
    using L = Layout<TAPS>;
    const int64_t pixels = args.batch * args.height * args.width;
    const auto gradient =
        L::kIs1x1 ? matrix_map(args.gradient, pixels, kOutputsOf1x1, args.gradient_pitch, kTilePixels)
                  : im2col_map(args.gradient, args.batch, args.height, args.width, args.gradient_pitch, kTilePixels);
    const auto y = matrix_map(args.y, pixels, kOutputsOf1x1, args.y_pitch, kTilePixels);
    const auto weight =
        matrix_map(args.weight, args.channels, L::kColumns, L::kColumns, kBlockChannels, L::kPanelColumns);
    const auto x = matrix_map(args.x, pixels, args.channels, args.x_pitch, kTilePixels);
    const auto out = matrix_map(args.out, pixels, args.channels, args.out_pitch, kTilePixels);
    const int64_t channel_blocks = (args.channels + kBlockChannels - 1) / kBlockChannels;
    const int64_t blocks = channel_blocks * args.splits;
    if (args.partials) {
      launch<dense_backward<T, TAPS, /*WEIGHT_GRADIENT=*/true>>(blocks, kThreads, L::kSharedBytes, stream, gradient, y,
                                                                weight, x, out, args);
    } else {
      launch<dense_backward<T, TAPS, /*WEIGHT_GRADIENT=*/false>>(blocks, kThreads, L::kSharedBytes, stream, gradient, y,
                                                                 weight, x, out, args);
    }
  }

  static void run(const Arguments& args, cudaStream_t stream) {
    if (args.taps == 1) {
      launch_variant<1>(args, stream);
    } else {
      launch_variant<9>(args, stream);
    }
  }
};

const Registration registration = register_kernel<Arguments, Launcher>("hopper_dense_backward");

}  // namespace
}  // namespace bbkernels
