// The backward pass of a dense layer's BN-ReLU-conv: input gradient, weight gradient and BN sums from one read of the
// input. The 1x1 has 128 outputs and can correct its gradient on the way in; the 3x3 has 32.
//
// common/backward.cuh says what a block owns, and what each of its warps does.
#include "../common/backward.cuh"
#include "../common/correction.cuh"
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

// Shared memory:
//
//                   1x1                                              3x3
//   0               3 stages of | gradient 2 x 8 KB | y 2 x 8 KB |   2 stages of | gradient 9 x 4 KB |
//   kFeatures       3 stages of | x 2 x 8 KB | out 2 x 8 KB |        5 stages of | x, then out over it, 2 x 8 KB |
//   kWeight         2 panels of [128, 64], 32 KB                     9 panels of [128, 32], 72 KB
//   kBarriers       the two pipelines' mbarriers
//   kWeightBarrier  the weight's mbarrier
template <int TAPS>
struct Layout : Panels<TAPS> {
  using P = Panels<TAPS>;
  static constexpr int kStageOut = P::kIs1x1 ? 2 * kSlabBytes : 0;
  using GradientPipeline =
      std::conditional_t<P::kIs1x1, Pipeline<3, 2 * P::kGradientBytes>, Pipeline<2, P::kGradientBytes>>;
  using FeaturePipeline = Pipeline<P::kIs1x1 ? 3 : 5, kStageOut + 2 * kSlabBytes>;

  static constexpr int kFeatures = GradientPipeline::kBytes;
  static constexpr int kWeight = kFeatures + FeaturePipeline::kBytes;
  static constexpr int kBarriers = kWeight + P::kWeightBytes;
  static constexpr int kFeatureBarriers = kBarriers + GradientPipeline::kBarrierBytes;
  static constexpr int kWeightBarrier = kFeatureBarriers + FeaturePipeline::kBarrierBytes;
  static constexpr int kSharedBytes = kWeightBarrier + kMbarrierBytes;

  static_assert(kSharedBytes <= kMaxSharedBytes);
  static_assert(kFeatures % kSwizzleAlignment == 0);
  static_assert(kWeight % kSwizzleAlignment == 0);
  static_assert(kBarriers % kMbarrierBytes == 0);
  static_assert(P::kColumns / 2 + kTilePixels / 2 < kConsumerRegisters,
                "both gradients' accumulators stay in registers");
};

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
  const BlockShare share(args);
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
      load_weight<L>(base + L::kWeight, weight, weight_barrier, share.first_channel);
      for (int tile = share.split; tile < share.tiles; tile += share.splits, gradients.advance()) {
        const int first_pixel = share.first_pixel_of(tile);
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
      // ---- Second producer: load x, and store its gradient
      move_features<L::kStageOut>(features, x, out, share, args.accumulate);
    }
  } else {
    // ---- Consumers. A thread has `channel` and the one eight further on.
    setmaxnreg_inc<kConsumerRegisters>();
    const int warpgroup = warp / kWarpgroupWarps;
    const int channel = share.first_channel + 16 * warp + lane / 4;
    const bool has_no_channels = share.first_channel + kSlabChannels * warpgroup >= share.channels;
    const Affine affine[] = {Affine::load(args.affine, channel, share.channels, args.affine_pitch),
                             Affine::load(args.affine, channel + 8, share.channels, args.affine_pitch)};
    float4 terms[4];
    if (L::kIs1x1 && args.correction) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        terms[j] = reinterpret_cast<const float4*>(args.correction)[threadIdx.x % kChunksPerPixel * 4 + j];
      }
    }
    typename L::WeightGradient weight_gradient = {};
    GradientSums sums[2];
    mbarrier_wait(weight_barrier, 0);

    for (int tile = share.split; tile < share.tiles; tile += share.splits) {
      // ---- Correct the gradient
      gradients.wait_full();
      if (L::kIs1x1 && args.correction) {
        correct_gradient<T>(gradients.buffer(), terms, share.first_pixel_of(tile), share.pixels, args.salt);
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
      start_input_gradient<T, L>(input_gradient, base + L::kWeight, gradients.buffer(), warpgroup);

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
        start_weight_gradient<T, L>(weight_gradient, activated, gradients.buffer());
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
    store_totals<L, WEIGHT_GRADIENT>(args, sums, weight_gradient, share.split, channel, share.channels);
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
    const auto weight = weight_map<L>(args.weight, args.channels);
    const auto x = matrix_map(args.x, pixels, args.channels, args.x_pitch, kTilePixels);
    const auto out = matrix_map(args.out, pixels, args.channels, args.out_pitch, kTilePixels);
    const int64_t blocks = BlockShare::blocks(args);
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
