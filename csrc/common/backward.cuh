// What the backward passes of dense layers share: dense_backward.cu and group_backward.cu.
//
// A block owns 128 input channels and every `splits`-th tile of 64 pixels. Channels are the rows of every product, so
// one transposed load of x serves the mask, the sums and the weight gradient.
//
// Warps 0-7 are two consumer warpgroups, each with one slab of 64 channels. In the third warpgroup, one lane of warp 8
// loads the weight and the gradient, and one lane of warp 9 loads x and stores the result.
#pragma once

#include "epilogues.cuh"
#include "pipeline.cuh"
#include "tensor_maps.h"

namespace bbkernels {

constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;
constexpr int kGradientWarp = kConsumerWarps;
constexpr int kFeatureWarp = kConsumerWarps + 1;
constexpr int kBlockChannels = 2 * kSlabChannels;
constexpr int kTilePixels = 64;
constexpr int kSlabBytes = kTilePixels * kRowBytes;
constexpr int kOutputsOf1x1 = 128;
constexpr int kOutputsOf3x3 = 32;
static_assert(kSlabBytes % kSwizzleAlignment == 0);

// Every thread starts with an equal share of the registers, in multiples of eight. The producers then give theirs up.
constexpr int kInitialRegisters = kRegistersPerSm / kThreads / 8 * 8;
constexpr int kProducerRegisters = 24;
constexpr int kConsumerRegisters = 240;
static_assert(kProducerRegisters * kWarpgroupThreads + kConsumerRegisters * kConsumerThreads <=
              kInitialRegisters * kThreads);

// The gradient's im2col matrix is [pixels, kColumns]. It and the weight are cut by columns into panels: two of 64
// outputs for the 1x1, and one for each tap of the 3x3.
template <int TAPS>
struct Panels {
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
  using WeightGradient = float[kFilterRows][kFilterRowColumns / 2];

  static_assert(kGradientPanelBytes % kSwizzleAlignment == 0 && kWeightPanelBytes % kSwizzleAlignment == 0);
};

// The channels and tiles that this block owns.
struct BlockShare {
  int channels;
  int splits;
  int split;
  int first_channel;
  int pixels;
  int tiles;
  const int64_t& backwards;

  template <class Arguments>
  static int64_t blocks(const Arguments& args) {
    return (args.channels + kBlockChannels - 1) / kBlockChannels * args.splits;
  }

  template <class Arguments>
  DEVICE explicit BlockShare(const Arguments& args) : backwards(args.backwards) {
    channels = args.channels;
    const int channel_blocks = (channels + kBlockChannels - 1) / kBlockChannels;
    splits = args.splits;
    split = blockIdx.x / channel_blocks;
    first_channel = blockIdx.x % channel_blocks * kBlockChannels;
    pixels = args.batch * args.height * args.width;
    tiles = (pixels + kTilePixels - 1) / kTilePixels;
  }

  DEVICE int first_pixel_of(int tile) const { return (backwards ? tiles - 1 - tile : tile) * kTilePixels; }
};

// ---- Producers. P is a `Panels`.

// A [channels, columns] weight. A box is one panel of a block's channels.
template <class P>
CUtensorMap weight_map(const void* weight, int64_t channels) {
  return matrix_map(weight, channels, P::kColumns, P::kColumns, kBlockChannels, P::kPanelColumns);
}

// Counts P::kWeightBytes on `barrier`.
template <class P>
DEVICE void load_weight(uint32_t to, const CUtensorMap& weight, uint32_t barrier, int first_channel) {
  for (int panel = 0; panel < P::kPanels; ++panel) {
    tma_load(to + panel * P::kWeightPanelBytes, weight, barrier, panel * P::kPanelColumns, first_channel);
  }
}

// Stores the result that the consumers left at STAGE_OUT in a stage, and then refills the stage with x and, to
// `accumulate`, with `out`. The stores run one trip round the ring behind the loads.
template <int STAGE_OUT, class FeaturePipeline>
DEVICE void move_features(FeaturePipeline& features, const CUtensorMap& x, const CUtensorMap& out,
                          const BlockShare& share, const int64_t& accumulate) {
  constexpr int kStages = FeaturePipeline::kStages;
  const int slabs = share.channels - share.first_channel > kSlabChannels ? 2 : 1;
  for (int tile = share.split; tile < share.tiles + kStages * share.splits; tile += share.splits, features.advance()) {
    if (tile >= kStages * share.splits) {
      features.wait_empty();
      for (int slab = 0; slab < slabs; ++slab) {
        const uint32_t from = features.buffer() + STAGE_OUT + slab * kSlabBytes;
        tma_store(out, from, share.first_channel + kSlabChannels * slab,
                  share.first_pixel_of(tile - kStages * share.splits));
      }
      tma_store_wait_read();
    }
    if (tile >= share.tiles) continue;
    const int tensors = accumulate ? 2 : 1;
    mbarrier_arrive_expect_tx(features.full_barrier(), tensors * slabs * kSlabBytes);
    for (int slab = 0; slab < slabs; ++slab) {
      const uint32_t to = features.buffer() + slab * kSlabBytes;
      const int channel = share.first_channel + kSlabChannels * slab;
      tma_load(to, x, features.full_barrier(), channel, share.first_pixel_of(tile));
      if (accumulate) tma_load(to + STAGE_OUT, out, features.full_barrier(), channel, share.first_pixel_of(tile));
    }
  }
  tma_store_wait();
}

// ---- Consumers. Each product is one group of wgmmas, which the caller waits for.

// [channels, pixels] += weight * gradient^T, for this warpgroup's slab of the block's weight.
template <class T, class P>
DEVICE void start_input_gradient(float (&input_gradient)[kTilePixels / 2], uint32_t weight, uint32_t gradient,
                                 int warpgroup) {
  const uint32_t own_weight = weight + warpgroup * kSlabChannels * P::kPanelRowBytes;
  const uint64_t weight_descriptor = make_descriptor<P::kPanelRowBytes>(own_weight);
  const uint64_t gradient_descriptor = make_descriptor<P::kPanelRowBytes>(gradient);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < P::kColumns / kWgmmaK; ++k) {
    constexpr int kWgmmasPerPanel = P::kPanelColumns / kWgmmaK;
    const int panel = k / kWgmmasPerPanel;
    const int offset = k % kWgmmasPerPanel * kWgmmaKBytes;
    const uint64_t a = advance_descriptor(weight_descriptor, panel * P::kWeightPanelBytes + offset);
    const uint64_t b = advance_descriptor(gradient_descriptor, panel * P::kGradientPanelBytes + offset);
    wgmma<T>(input_gradient, a, b);
  }
  wgmma_commit_group();
}

// [channels, columns] += activated * gradient, where `activated` is [channels, pixels].
template <class T, class P>
DEVICE void start_weight_gradient(typename P::WeightGradient& weight_gradient, uint32_t (&activated)[4][4],
                                  uint32_t gradient) {
  // A row of this operand continues in the next panel.
  const uint64_t across_panels =
      make_descriptor<P::kPanelRowBytes>(gradient, 8 * P::kPanelRowBytes, P::kGradientPanelBytes);
  fence_operand(activated);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < kTilePixels / kWgmmaK; ++k) {
#pragma unroll
    for (int filter_row = 0; filter_row < P::kFilterRows; ++filter_row) {
      const int offset = filter_row * P::kFilterRowBytes + k * kWgmmaK * P::kPanelRowBytes;
      wgmma<T, kTranspose>(weight_gradient[filter_row], activated[k], advance_descriptor(across_panels, offset));
    }
  }
  wgmma_commit_group();
}

// Stores a thread's totals for `channel` and the one eight further on, in this split's row of `layer.sums`, which may
// be null, and with WEIGHT_GRADIENT of `layer.partials`, which is [splits, channels, columns].
template <class P, bool WEIGHT_GRADIENT, class LayerArguments>
DEVICE void store_totals(const LayerArguments& layer, GradientSums (&sums)[2],
                         const typename P::WeightGradient& weight_gradient, int split, int channel, int channels) {
  const int lane = threadIdx.x % kWarpThreads;
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    if (layer.sums) sums[e].store(layer.sums, split, channel + 8 * e, channels);
    if (!WEIGHT_GRADIENT || channel + 8 * e >= channels) continue;
    float* first_pair = layer.partials + (int64_t(split) * channels + channel + 8 * e) * P::kColumns + lane % 4 * 2;
#pragma unroll
    for (int j = 0; j < P::kColumns / 8; ++j) {
      constexpr int kPairsPerFilterRow = P::kFilterRowColumns / 8;
      const auto& accumulator = weight_gradient[j / kPairsPerFilterRow];
      const int index = j % kPairsPerFilterRow * 4 + 2 * e;
      *reinterpret_cast<float2*>(first_pair + 8 * j) = {accumulator[index], accumulator[index + 1]};
    }
  }
}

}  // namespace bbkernels
