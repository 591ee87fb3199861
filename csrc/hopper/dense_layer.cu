// A dense layer of growth 32 in one kernel: BN-ReLU-1x1, BN-ReLU-3x3, with the bottleneck kept in shared memory.
// Without the 1x1's weight it is BN-ReLU-3x3 alone on a stored bottleneck, as training needs.
//
// The batch is a stack of lines. A block walks down a strip of it, a few lines a round, and keeps the two lines before
// them in a ring. For the 3x3 a warp gathers 16 pixels once for each filter row and multiplies them by all three filter
// columns at once. Neighbouring lanes then trade results, which finishes the inner 14 pixels.
//
// Warps 0-7 are the consumers, and one lane of warp 8 is the producer.
#include "../common/bottleneck_mainloop.cuh"
#include "../common/epilogues.cuh"
#include "../common/launch.cuh"
#include "../common/registration.h"
#include "../common/tensor_maps.h"

namespace bbkernels {
namespace {

#define FIELDS(FIELD)                                                                                \
  FIELD(int64_t, bfloat16)                                                                           \
  FIELD(const void*, x)   /* [lines, width, channels] */                                             \
  FIELD(int64_t, x_pitch) /* elements from one pixel to the next */                                  \
  FIELD(int64_t, channels)                                                                           \
  FIELD(int64_t, settled)       /* channels that were complete before the previous kernel started */ \
  FIELD(const float*, before)   /* the affine of x */                                                \
  FIELD(const void*, narrowing) /* the 1x1's weight, [128, channels]; or null */                     \
  FIELD(const float*, between)  /* the affine of the 1x1's result */                                 \
  FIELD(const void*, growing)   /* the 3x3's weight, [32, 9, 128] */                                 \
  FIELD(void*, out)             /* [lines, width, 32] */                                             \
  FIELD(int64_t, out_pitch)                                                                          \
  FIELD(float*, partials) /* statistics of the 3x3 alone, a row for each warp; or null */            \
  FIELD(float*, counts)   /* the pixels in each of those rows */                                     \
  FIELD(int64_t, lines)   /* batch * height */                                                       \
  FIELD(int64_t, height)                                                                             \
  FIELD(int64_t, width)                                                                              \
  FIELD(int64_t, strip) /* columns of a round, at most 56; neighbouring strips share two */          \
  FIELD(int64_t, rows)  /* lines of a round; rows * strip is at most 112 */                          \
  FIELD(int64_t, strips)                                                                             \
  FIELD(int64_t, span)      /* a block owns `span` lines of one strip */                             \
  FIELD(int64_t, backwards) /* whether to walk up instead */                                         \
  FIELD(int64_t, ahead)     /* how many stages ahead to prefetch x into L2 */
DECLARE_ARGUMENTS(FIELDS);

constexpr int kThreads = kConsumerThreads + kWarpThreads;
constexpr int kProducerWarp = kConsumerWarps;
constexpr int kGrowth = 32;
constexpr int kBottleneckSlabs = kBottleneckChannels / kSlabChannels;
constexpr int kWarpPixels = 14;  // that a warp finishes in a round
constexpr int kRoundPixels = kConsumerWarps * kWarpPixels;
constexpr int kBottleneckWarps = kRoundPixels / 16;  // that have pixels of the bottleneck, 16 each
constexpr int kMaxStrip = 56;
static_assert(kRoundPixels % 16 == 0);

// The 3x3's weight lies in tiles of [32 filters, 64 channels], ordered [filter row][slab][filter column], so that the
// three columns of a filter row are one B operand of 96 rows.
constexpr int kFilterTileBytes = kGrowth * kRowBytes;
constexpr int kFilterTiles = 3 * kBottleneckSlabs * 3;
constexpr int kFilterBytes = kFilterTiles * kFilterTileBytes;

// The ring holds rows + 2 lines of the activated bottleneck, and after them a pixel of zeros for the 3x3's padding:
//
//   | pixels 0, 2, ... 222 | the zero pixel, 224 | 48 bytes | pixels 1, 3, ... 223 |
//
// An 8x8 matrix is stored from eight consecutive pixels, and loaded from every other pixel. With these paddings the
// eight rows of either order miss each other's banks.
constexpr int kRingPixels = kRoundPixels + 2 * kMaxStrip;
constexpr int kZeroPixel = kRingPixels;
constexpr int kPixelBytes = kBottleneckChannels * kElementBytes;
constexpr int kPixelPitch = kPixelBytes + kChunkBytes;
constexpr int kOddPixels = (kRingPixels / 2 + 1) * kPixelPitch + 3 * kChunkBytes;
constexpr int kRingBytes = kOddPixels + kRingPixels / 2 * kPixelPitch;
constexpr int kAllBanksBytes = 128;
static_assert(kPixelPitch % kAllBanksBytes == kChunkBytes, "every other pixel is one chunk further on in the banks");
static_assert(kOddPixels % kAllBanksBytes == kAllBanksBytes / 2, "odd pixels start half the banks away from even ones");

// Shared memory:
//
//   0               with the 1x1, 3 stages of | x [112, 64] 14 KB | weight [128, 64] 16 KB | affine, padded, 1 KB |
//                   without it,   6 stages of | x [112, 64] 14 KB | affine, padded, 1 KB |
//   kFilters        the 3x3's weight, 72 KB
//   kRing           the ring of lines, 60 KB
//   kBetween        the bottleneck's 128 scales and 128 shifts, 1 KB
//   kBarriers       the pipeline's mbarriers
//   kFilterBarrier  the mbarrier of the 3x3's weight
template <bool HAS_1X1>
struct Layout {
  static constexpr int kWeightBytes = HAS_1X1 ? kBottleneckWeightBytes : 0;
  static constexpr int kStageWeight = kRoundPixels * kRowBytes;
  static constexpr int kStageAffine = kStageWeight + kWeightBytes;
  using InputPipeline = Pipeline<HAS_1X1 ? 3 : 6, kStageAffine + kSwizzleAlignment>;

  static constexpr int kFilters = InputPipeline::kBytes;
  static constexpr int kRing = kFilters + kFilterBytes;
  static constexpr int kBetween = kRing + kRingBytes;
  static constexpr int kBarriers = kBetween + kBottleneckSlabs * kSlabAffineBytes;
  static constexpr int kFilterBarrier = kBarriers + InputPipeline::kBarrierBytes;
  static constexpr int kSharedBytes = kFilterBarrier + kMbarrierBytes;

  static_assert(kSharedBytes <= kMaxSharedBytes);
  static_assert(kFilters % kSwizzleAlignment == 0 && kFilterTileBytes % kSwizzleAlignment == 0);
  static_assert(kRing % kChunkBytes == 0);
  static_assert(kBarriers % kMbarrierBytes == 0);
};

template <class T, bool HAS_1X1>
__global__ __launch_bounds__(kThreads, 1) void dense_layer(const __grid_constant__ CUtensorMap x,
                                                           const __grid_constant__ CUtensorMap before,
                                                           const __grid_constant__ CUtensorMap weight_1x1,
                                                           const __grid_constant__ CUtensorMap weight_3x3,
                                                           const Arguments args) {
  // ---- Set up
  using L = Layout<HAS_1X1>;
  const uint32_t base = shared_base();
  const uint32_t filter_barrier = base + L::kFilterBarrier;
  typename L::InputPipeline input{base, base + L::kBarriers};
  const auto ring_address = [&](int pixel) {
    return base + L::kRing + (pixel >> 1) * kPixelPitch + (pixel & 1) * kOddPixels;
  };
  const int warp = warp_index();
  const int lane = threadIdx.x % kWarpThreads;
  const int strip = args.strip;
  const int rows = args.rows;
  const int height = args.height;
  const int width = args.width;
  const int slabs = (int(args.channels) + kSlabChannels - 1) / kSlabChannels;
  const int left = blockIdx.x % int(args.strips) * (strip - 2);
  const int top = blockIdx.x / int(args.strips) * int(args.span);
  const int span = min(int(args.span), int(args.lines) - top);
  const int rounds = (span + 1 + rows) / rows;  // enough for span + 2 lines
  // Step s of the walk is line `origin + s * direction`. Loading runs one step ahead of it and starts at -1.
  const int direction = args.backwards ? -1 : 1;
  const int origin = args.backwards ? top + span - 1 : top;

  if (threadIdx.x == 0) {
    input.init_barriers();
    mbarrier_init(filter_barrier, 1);
    fence_proxy_async();
  }
  if (threadIdx.x < kPixelBytes / kChunkBytes) shared<uint4>(ring_address(kZeroPixel) + kChunkBytes * threadIdx.x) = {};
  __syncthreads();
  // The previous layer writes only the last channels, so the settled ones can be multiplied while it runs.
  if (!args.settled) griddep_wait_and_launch_dependents();

  // ---- Producer: load one slab of a round into each stage
  if (warp == kProducerWarp) {
    if (lane != 0) return;
    const auto top_line_of = [&](int round) {
      return args.backwards ? origin + 2 - (round + 1) * rows : origin - 1 + round * rows;
    };
    int prefetch_round = args.ahead / slabs;
    int prefetch_slab = args.ahead % slabs;
    bool waited = !args.settled;
    for (int round = 0; round < rounds; ++round) {
      for (int slab = 0; slab < slabs; ++slab, input.advance()) {
        if (!waited && min(kSlabChannels * slab + kSlabChannels, int(args.channels)) > args.settled) {
          griddep_wait_and_launch_dependents();
          waited = true;
        }
        input.wait_empty();
        mbarrier_arrive_expect_tx(input.full_barrier(), rows * strip * kRowBytes + L::kWeightBytes + kSlabAffineBytes);
        const int channel = kSlabChannels * slab;
        tma_load(input.buffer(), x, input.full_barrier(), channel, left, top_line_of(round));
        if (HAS_1X1) tma_load(input.buffer() + L::kStageWeight, weight_1x1, input.full_barrier(), channel, 0);
        tma_load(input.buffer() + L::kStageAffine, before, input.full_barrier(), channel, 0);

        if (args.ahead && prefetch_round < rounds) {
          tma_prefetch_l2(x, kSlabChannels * prefetch_slab, left, top_line_of(prefetch_round));
        }
        ++prefetch_slab;
        if (prefetch_slab == slabs) {
          prefetch_slab = 0;
          ++prefetch_round;
        }

        // The 3x3's weight is loaded once, behind the first stage, which is needed sooner.
        if (round + slab > 0) continue;
        mbarrier_arrive_expect_tx(filter_barrier, kFilterBytes);
        for (int i = 0; i < kFilterTiles; ++i) {
          const int filter_row = i / (3 * kBottleneckSlabs);
          const int filter_slab = i / 3 % kBottleneckSlabs;
          const int filter_column = i % 3;
          const int tap = filter_row * 3 + filter_column;
          const int element = tap * kBottleneckChannels + filter_slab * kSlabChannels;
          tma_load(base + L::kFilters + i * kFilterTileBytes, weight_3x3, filter_barrier, element, 0, 0, 0);
        }
      }
    }
    return;
  }

  // ---- Consumers: find this thread's pixels, which are numbered line by line within a round
  static_assert(kConsumerThreads == 2 * kBottleneckChannels, "each thread copies one scale or shift");
  if (HAS_1X1) shared<float>(base + L::kBetween + 4 * threadIdx.x) = args.between[threadIdx.x];

  // The pixel that this lane addresses when the warp stores the bottleneck.
  const int stored = 16 * warp + lane % 16;
  const int stored_line = args.backwards ? rows - 1 - stored / strip : stored / strip;
  // The pixel that it addresses when the warp gathers. Of the warp's 16, the even ones are rows 0-7 of the A operand
  // and the odd ones rows 8-15, so a thread's two results are neighbours.
  const int first_gathered = kWarpPixels * warp - 1;
  const int gathered = first_gathered + lane % 8 * 2 + lane / 8 % 2;
  const bool gathers = gathered >= 0 && gathered < rows * strip;
  const int gathered_line = gathered / strip;
  const int gathered_column = gathered % strip;
  const int stored_column = stored % strip;
  // Those two results. One is complete if the warp has both its neighbours, and so has the strip unless the image ends.
  int line[2];
  int column[2];
  bool complete[2];
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const int position = lane / 4 * 2 + e;
    const int pixel = first_gathered + position;
    const int strip_column = pixel % strip;
    line[e] = pixel / strip;
    column[e] = left + strip_column;
    complete[e] = position >= 1 && position <= kWarpPixels &&            // inside the warp's pixels
                  line[e] < rows && column[e] < width &&                 // inside the round and the image
                  (strip_column > 0 || left == 0) &&                     // has its left neighbour
                  (strip_column < strip - 1 || column[e] == width - 1);  // has its right neighbour
  }
  // A slot is a line's place in the ring.
  const auto wrap_slot = [&](int slot) {
    if (slot < 0) return slot + rows + 2;
    if (slot >= rows + 2) return slot - rows - 2;
    return slot;
  };

  Moments<8> moments;
  int round = 0;
  int first_slot = 0;
  while (round < rounds) {
    // ---- The bottleneck of this round's new lines: compute it, or load and activate it
    uint32_t bottleneck[kBottleneckSlabs][4][4];
    float accumulator_1x1[64];
    if constexpr (HAS_1X1) {
      bottleneck_mainloop<T, kRoundPixels>(accumulator_1x1, input, slabs, warp);
    } else {
#pragma unroll
      for (auto& fragments : bottleneck) {
        input.wait_full();
        if (warp < kBottleneckWarps)
          load_affine_relu<T>(fragments, input.buffer(), input.buffer() + L::kStageAffine, warp);
        input.release();
      }
    }

    // ---- Put it in the ring. Pixels beyond the round go beyond the ring's last line.
    sync_consumers();  // the previous round has read the lines that this one replaces
    if (warp < kBottleneckWarps) {
      const bool in_round = stored < rows * strip;
      const int pixel = in_round ? wrap_slot(first_slot + stored_line) * strip + stored_column : stored + 2 * strip;
#pragma unroll
      for (int k = 0; k < kBottleneckChannels / 16; ++k) {
        auto& fragment = bottleneck[k / 4][k % 4];
        if constexpr (HAS_1X1) {
          const auto pair = [&](int r) { return accumulator_pair(accumulator_1x1, k, r); };
          affine_relu_block<T, kBottleneckChannels>(fragment, base + L::kBetween, k, pair);
        }
        stmatrix(ring_address(pixel) + kWgmmaKBytes * k + lane / 16 * kChunkBytes, fragment);
      }
    }
    sync_consumers();

    // ---- The 3x3, as [pixels, 3 filter columns x 32 filters]. Each part is one slab of one filter row.
    const int first_step = round * rows - 2;
    const int image_row = unsigned(origin + (first_step + gathered_line) * direction) % unsigned(height);
    float accumulator[48];
    uint32_t a[kBottleneckSlabs][4][4];
    zero_accumulator(accumulator);
    mbarrier_wait(filter_barrier, 0);
#pragma unroll
    for (int part = 0; part < 3 * kBottleneckSlabs; ++part) {
      const int row_offset = part / kBottleneckSlabs - 1;
      const int slab = part % kBottleneckSlabs;
      const bool inside = gathers && in_range(image_row + row_offset, height);
      int pixel = kZeroPixel;
      if (inside) {
        const int slot = wrap_slot(first_slot + gathered_line - 1 + row_offset * direction);
        pixel = slot * strip + gathered_column;
      }
      if (part >= kBottleneckSlabs) wgmma_wait_group<1>();  // for the part that last used a[slab]
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        ldmatrix(a[slab][k], ring_address(pixel) + slab * kRowBytes + kWgmmaKBytes * k + lane / 16 * kChunkBytes);
      }
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int offset = part * 3 * kFilterTileBytes + kWgmmaKBytes * k;
        wgmma<T>(accumulator, a[slab][k], advance_descriptor(make_descriptor(base + L::kFilters), offset));
      }
      wgmma_commit_group();
    }
    wgmma_wait_group<0>();
    fence_operand(accumulator);

    // ---- Add each pixel's middle filter column to its left neighbour's left one and its right neighbour's right one
    constexpr int kMiddle = 16;  // where those filter columns start in the accumulator
    constexpr int kRight = 32;
    constexpr int kLanesPerRow = 4;
    float out[2][8];  // two pixels by eight neighbouring channels; see `weight_3x3_map`
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      const int even = c / 2 * 4 + c % 2;  // channel c of the thread's first pixel
      const int odd = even + 2;            // and of its second
      const float from_left[] = {__shfl_up_sync(kAllLanes, accumulator[odd], kLanesPerRow), accumulator[even]};
      const float from_right[] = {accumulator[kRight + odd],
                                  __shfl_down_sync(kAllLanes, accumulator[kRight + even], kLanesPerRow)};
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        out[e][c] = accumulator[kMiddle + even + 2 * e];
        out[e][c] += column[e] > 0 ? from_left[e] : 0.f;
        out[e][c] += column[e] < width - 1 ? from_right[e] : 0.f;
      }
    }

    // ---- Store, and take statistics of the values as stored
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int step = first_step + line[e];
      const bool valid = complete[e] && in_range(step, span);
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        pairs[j] = pack<T>(out[e][2 * j], out[e][2 * j + 1]);
        const float2 rounded = unpack<T>(pairs[j]);
        out[e][2 * j] = rounded.x;
        out[e][2 * j + 1] = rounded.y;
      }
      const int64_t pixel = (origin + step * direction) * width + column[e];
      T* target = static_cast<T*>(args.out) + pixel * args.out_pitch + lane % 4 * 8;
      if (valid) *reinterpret_cast<uint4*>(target) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      if (!HAS_1X1 && args.partials) moments.add(out[e], valid);
    }

    ++round;
    first_slot = wrap_slot(first_slot + rows);
  }

  // ---- Finish
  if (!HAS_1X1 && args.partials) {
    const int row = blockIdx.x * kConsumerWarps + warp;
    const int channel = lane % 4 * 8;
    moments.store</*LANES=*/8, /*STRIDE=*/4>(args.partials, args.counts, row, channel, /*channel_step=*/1, kGrowth);
  }
}

// A box is one slab of one tap of all 32 filters. Row 8 * j + 2 * t + c of it is filter 8 * t + 2 * j + c, so that the
// accumulator's columns in a thread with lane % 4 == t are eight neighbouring channels.
CUtensorMap weight_3x3_map(const void* weight) {
  constexpr int kFilterElements = 9 * kBottleneckChannels;
  const Axis elements{kFilterElements, 1, kSlabChannels};
  const Axis c{2, kFilterElements, 2};
  const Axis t{4, 8 * kFilterElements, 4};
  const Axis j{4, 2 * kFilterElements, 4};
  return tiled_map(weight, {elements, c, t, j});
}

template <class T>
struct Launcher {
  template <bool HAS_1X1>
  static void launch_variant(const Arguments& args, cudaStream_t stream) {
    const Axis channels{args.channels, 1, kSlabChannels};
    const Axis columns{args.width, args.x_pitch, args.strip};
    const Axis lines{args.lines, args.width * args.x_pitch, args.rows};
    const auto x = tiled_map(args.x, {channels, columns, lines});
    const auto before = affine_map(args.before, args.channels);
    const auto weight_1x1 =
        matrix_map(args.narrowing, kBottleneckChannels, args.channels, args.channels, kBottleneckChannels);
    const auto weight_3x3 = weight_3x3_map(args.growing);
    const int64_t spans = (args.lines + args.span - 1) / args.span;
    launch<dense_layer<T, HAS_1X1>>(args.strips * spans, kThreads, Layout<HAS_1X1>::kSharedBytes, stream, x, before,
                                    weight_1x1, weight_3x3, args);
  }

  static void run(const Arguments& args, cudaStream_t stream) {
    if (args.narrowing) {
      launch_variant</*HAS_1X1=*/true>(args, stream);
    } else {
      launch_variant</*HAS_1X1=*/false>(args, stream);
    }
  }
};

const Registration registration = register_kernel<Arguments, Launcher>("hopper_dense_layer");

}  // namespace
}  // namespace bbkernels
