// The backward passes of two dense layers' BN-ReLU-1x1 over the channels that both read, from one read of x and one
// update of its gradient. Each has 128 outputs, and can correct its gradient on the way in.
//
// common/backward.cuh says what a block owns, and what each of its warps does. The layers take turns on each tile, and
// their input gradients are summed in registers. A third layer's weight gradient would not fit there.
#include "../common/backward.cuh"
#include "../common/correction.cuh"
#include "../common/epilogues.cuh"
#include "../common/launch.cuh"
#include "../common/pipeline.cuh"
#include "../common/registration.h"
#include "../common/tensor_maps.h"

namespace bbkernels {
namespace {

#define LAYER_FIELDS(FIELD, PREFIX)                                                                             \
  FIELD(const void*, PREFIX##gradient)   /* of the convolution's result, [pixels, 128] */                       \
  FIELD(int64_t, PREFIX##gradient_pitch) /* elements from one pixel to the next */                              \
  FIELD(const void*, PREFIX##y)          /* with `correction`, the gradient is gradient + slope * y + offset */ \
  FIELD(int64_t, PREFIX##y_pitch)                                                                               \
  FIELD(const float*, PREFIX##correction) /* [128, 2] slopes and offsets; or null */                            \
  FIELD(int64_t, PREFIX##salt)            /* seeds the correction's stochastic rounding */                      \
  FIELD(const void*, PREFIX##weight)      /* [channels, 128] */                                                 \
  FIELD(const float*, PREFIX##affine)     /* of x */                                                            \
  FIELD(int64_t, PREFIX##affine_pitch)                                                                          \
  FIELD(float*, PREFIX##sums)     /* BN's sums, a row for each split; or null */                                \
  FIELD(float*, PREFIX##partials) /* the weight's gradient, a row for each split; or null in both */

#define FIELDS(FIELD)                                                                   \
  FIELD(int64_t, bfloat16)                                                              \
  LAYER_FIELDS(FIELD, first_)                                                           \
  LAYER_FIELDS(FIELD, second_)                                                          \
  FIELD(const void*, x) /* [pixels, channels] */                                        \
  FIELD(int64_t, x_pitch)                                                               \
  FIELD(int64_t, channels)                                                              \
  FIELD(void*, out) /* the gradient of x */                                             \
  FIELD(int64_t, out_pitch)                                                             \
  FIELD(int64_t, accumulate) /* whether to add to `out` */                              \
  FIELD(int64_t, batch)                                                                 \
  FIELD(int64_t, height)                                                                \
  FIELD(int64_t, width)                                                                 \
  FIELD(int64_t, splits)    /* how many blocks share the pixels of the same channels */ \
  FIELD(int64_t, backwards) /* whether to take the last tile first */
DECLARE_ARGUMENTS(FIELDS);

constexpr int kLayers = 2;

struct LayerArguments {
  LAYER_FIELDS(ARGUMENT_FIELD, )
};

struct Layer {
  CUtensorMap gradient;
  CUtensorMap y;
  CUtensorMap weight;
  LayerArguments args;
};

struct Group {
  Layer layers[kLayers];
};

// Shared memory:
//
//   0               3 stages of | gradient 2 x 8 KB | y 2 x 8 KB |, which the layers take in turn
//   kFeatures       2 stages of | x 2 x 8 KB | out 2 x 8 KB |
//   kWeights        for each layer, 2 panels of [128, 64], 32 KB
//   kTerms          for each layer, its correction's slopes and offsets, 1 KB
//   kBarriers       the two pipelines' mbarriers
//   kWeightBarrier  the weights' mbarrier
struct Layout : Panels<1> {
  static constexpr int kStageOut = 2 * kSlabBytes;
  using GradientPipeline = Pipeline<3, kStageY + kGradientBytes>;
  using FeaturePipeline = Pipeline<2, kStageOut + 2 * kSlabBytes>;
  static constexpr int kChannelPairs = kOutputsOf1x1 / 2;
  static constexpr int kTermBytes = kChannelPairs * sizeof(float4);

  static constexpr int kFeatures = GradientPipeline::kBytes;
  static constexpr int kWeights = kFeatures + FeaturePipeline::kBytes;
  static constexpr int kTerms = kWeights + kLayers * kWeightBytes;
  static constexpr int kBarriers = kTerms + kLayers * kTermBytes;
  static constexpr int kFeatureBarriers = kBarriers + GradientPipeline::kBarrierBytes;
  static constexpr int kWeightBarrier = kFeatureBarriers + FeaturePipeline::kBarrierBytes;
  static constexpr int kSharedBytes = kWeightBarrier + kMbarrierBytes;

  static_assert(kSharedBytes <= kMaxSharedBytes);
  static_assert(kFeatures % kSwizzleAlignment == 0 && kWeights % kSwizzleAlignment == 0);
  static_assert(kTerms % sizeof(float4) == 0 && kBarriers % kMbarrierBytes == 0);
  static_assert(GradientPipeline::kStages > 2, "the consumers hold two stages, while a third is being filled");
  static_assert(kLayers * (kColumns / 2 + kTilePixels / 2) < kConsumerRegisters, "every gradient stays in registers");
};

// Where a layer's terms for pair j of a chunk's channels lie. Neighbouring lanes have neighbouring chunks, and so read
// different banks.
DEVICE uint32_t term_address(uint32_t base, int layer, int chunk, int j) {
  return base + Layout::kTerms + layer * Layout::kTermBytes + (j * kChunksPerPixel + chunk) * sizeof(float4);
}

template <class T, bool WEIGHT_GRADIENT>
__global__ __launch_bounds__(kThreads, 1) void group_backward(const __grid_constant__ Group group,
                                                              const __grid_constant__ CUtensorMap x,
                                                              const __grid_constant__ CUtensorMap out,
                                                              const Arguments args) {
  // ---- Set up
  using L = Layout;
  const uint32_t base = shared_base();
  const uint32_t weight_barrier = base + L::kWeightBarrier;
  L::GradientPipeline gradients{base, base + L::kBarriers};
  L::FeaturePipeline features{base + L::kFeatures, base + L::kFeatureBarriers};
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
      // ---- First producer: load the weights, and then each tile's gradients
      mbarrier_arrive_expect_tx(weight_barrier, kLayers * L::kWeightBytes);
#pragma unroll
      for (int i = 0; i < kLayers; ++i) {
        const uint32_t to = base + L::kWeights + i * L::kWeightBytes;
        load_weight<L>(to, group.layers[i].weight, weight_barrier, share.first_channel);
      }
      for (int tile = share.split; tile < share.tiles; tile += share.splits) {
        const int first_pixel = share.first_pixel_of(tile);
#pragma unroll
        for (const Layer& layer : group.layers) {
          gradients.wait_empty();
          const int tensors = layer.args.correction ? 2 : 1;
          mbarrier_arrive_expect_tx(gradients.full_barrier(), tensors * L::kGradientBytes);
          for (int panel = 0; panel < L::kPanels; ++panel) {
            const uint32_t to = gradients.buffer() + panel * L::kGradientPanelBytes;
            const int column = panel * L::kPanelColumns;
            tma_load(to, layer.gradient, gradients.full_barrier(), column, first_pixel);
            if (layer.args.correction) tma_load(to + kStageY, layer.y, gradients.full_barrier(), column, first_pixel);
          }
          gradients.advance();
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
    const bool has_channels = share.first_channel + kSlabChannels * warpgroup < share.channels;
    Affine affine[kLayers][2];
#pragma unroll
    for (int i = 0; i < kLayers; ++i) {
      const LayerArguments& layer = group.layers[i].args;
      affine[i][0] = Affine::load(layer.affine, channel, share.channels, layer.affine_pitch);
      affine[i][1] = Affine::load(layer.affine, channel + 8, share.channels, layer.affine_pitch);
      const int pair = threadIdx.x;
      if (layer.correction && pair < L::kChannelPairs) {
        const float4 terms = reinterpret_cast<const float4*>(layer.correction)[pair];
        shared<float4>(term_address(base, i, pair / 4, pair % 4)) = terms;
      }
    }
    L::WeightGradient weight_gradient[kLayers] = {};
    GradientSums sums[kLayers][2];
    L::GradientPipeline previous_gradient = gradients;  // one stage behind, where a wgmma may still be reading
    sync_consumers();
    mbarrier_wait(weight_barrier, 0);

    for (int tile = share.split; tile < share.tiles; tile += share.splits) {
      float2 total[4][4];  // the gradient of x so far, by block and pair
#pragma unroll
      for (int i = 0; i < kLayers; ++i) {
        // ---- Correct the gradient, while the previous turn's weight gradient runs
        const LayerArguments& layer = group.layers[i].args;
        const uint32_t gradient = gradients.buffer();
        gradients.wait_full();
        gradients.advance();
        if (layer.correction) {
          float4 terms[4];
#pragma unroll
          for (int j = 0; j < 4; ++j)
            terms[j] = shared<float4>(term_address(base, i, threadIdx.x % kChunksPerPixel, j));
          correct_gradient<T>(gradient, terms, share.first_pixel_of(tile), share.pixels, layer.salt);
        }
        wgmma_wait_group<0>();
        if (i > 0 || tile != share.split) previous_gradient.release();
        if (!has_channels) {
          if (i == 0) features.wait_full();
          if (i == kLayers - 1) features.release();
          continue;
        }

        // ---- The input's gradient: [channels, pixels] = weight * gradient^T
        float input_gradient[kTilePixels / 2];
        zero_accumulator(input_gradient);
        start_input_gradient<T, L>(input_gradient, base + L::kWeights + i * L::kWeightBytes, gradient, warpgroup);
        if (i == 0) features.wait_full();
        wgmma_wait_group<0>();
        fence_operand(input_gradient);

        // ---- Take it through BN-ReLU into the total, which the last layer leaves in the stage to be stored.
        // x is activated in the same pass, as the second layer has no registers for that any earlier.
        const uint32_t x_slab = features.buffer() + warpgroup * kSlabBytes;
        uint32_t activated[4][4];
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const uint32_t out_address = transposed_block_address(x_slab + L::kStageOut, k);
          uint32_t x_fragment[4];
          uint32_t out_fragment[4] = {};
          ldmatrix<kTranspose>(x_fragment, transposed_block_address(x_slab, k));
          if (i == 0 && args.accumulate) ldmatrix<kTranspose>(out_fragment, out_address);
#pragma unroll
          for (int r = 0; r < 4; ++r) {
            const Affine& norm = affine[i][r % 2];
            const float2 value = unpack<T>(x_fragment[r]);
            const float2 g = accumulator_pair(input_gradient, k, r);
            const float2 addend = i == 0 ? unpack<T>(out_fragment[r]) : total[k][r];
            total[k][r] = sums[i][r % 2].backpropagate(g, value, norm, /*relu=*/true, addend);
            activated[k][r] = pack_relu<T>(norm(value.x), norm(value.y));
            out_fragment[r] = pack<T>(total[k][r].x, total[k][r].y);
          }
          if (i == kLayers - 1) stmatrix<kTranspose>(out_address, out_fragment);
        }
        if (i == kLayers - 1) {
          fence_proxy_async();
          features.release();
        }

        // ---- Start the weight's gradient: [channels, outputs] += relu(affine(x))^T * gradient
        if constexpr (WEIGHT_GRADIENT) start_weight_gradient<T, L>(weight_gradient[i], activated, gradient);
      }
    }

    // ---- Finish: store this split's sums and weight gradients
    wgmma_wait_group<0>();
#pragma unroll
    for (int i = 0; i < kLayers; ++i) {
      const LayerArguments& layer = group.layers[i].args;
      if constexpr (WEIGHT_GRADIENT) fence_operand(weight_gradient[i][0]);
      store_totals<L, WEIGHT_GRADIENT>(layer, sums[i], weight_gradient[i], share.split, channel, share.channels);
    }
  }
}

template <class T>
struct Launcher {
  static void run(const Arguments& args, cudaStream_t stream) {
    const int64_t pixels = args.batch * args.height * args.width;
    const auto with_maps = [&](const LayerArguments& layer) {
      const auto gradient = matrix_map(layer.gradient, pixels, kOutputsOf1x1, layer.gradient_pitch, kTilePixels);
      const auto y = matrix_map(layer.y, pixels, kOutputsOf1x1, layer.y_pitch, kTilePixels);
      return Layer{gradient, y, weight_map<Layout>(layer.weight, args.channels), layer};
    };
#define VALUE(type, name) args.name,
    const Group group{{with_maps({LAYER_FIELDS(VALUE, first_)}), with_maps({LAYER_FIELDS(VALUE, second_)})}};
#undef VALUE
    const auto x = matrix_map(args.x, pixels, args.channels, args.x_pitch, kTilePixels);
    const auto out = matrix_map(args.out, pixels, args.channels, args.out_pitch, kTilePixels);
    const int64_t blocks = BlockShare::blocks(args);
    if (args.first_partials) {
      launch<group_backward<T, /*WEIGHT_GRADIENT=*/true>>(blocks, kThreads, Layout::kSharedBytes, stream, group, x, out,
                                                          args);
    } else {
      launch<group_backward<T, /*WEIGHT_GRADIENT=*/false>>(blocks, kThreads, Layout::kSharedBytes, stream, group, x,
                                                           out, args);
    }
  }
};

const Registration registration = register_kernel<Arguments, Launcher>("hopper_group_backward");

}  // namespace
}  // namespace bbkernels
