// A 3x3 convolution of 64 or 128 channels, for VGG's first stages and their input gradients.
//
// A block keeps 64 filters in shared memory. Each of its two warpgroups is a worker, which takes tiles of 16x8 pixels
// in turn and issues its own TMA. One halo tile serves all nine taps: a tap is only another start address, since the
// swizzle is a function of the address. Pixels are the product's columns, so a pooling window lies in one thread.
#include "../common/epilogues.cuh"
#include "../common/launch.cuh"
#include "../common/prologues.cuh"
#include "../common/registration.h"
#include "../common/tensor_maps.h"

namespace bbkernels {
namespace {

// Python passes these numbers as `mode`.
enum Mode {
  kStore = 0,      // bias, affine and ReLU, with statistics
  kPool = 1,       // bias, affine, ReLU and a 2x2 max pool
  kGradient = 2,   // the result is a gradient, and goes back through the BN-ReLU of `saved`, with BN's sums
  kFromImage = 3,  // as kPool, but computes the halo tile itself, by a first convolution of a packed image
};

#define FIELDS(FIELD)                                                                                        \
  FIELD(int64_t, bfloat16)                                                                                   \
  FIELD(int64_t, mode)                                                                                       \
  FIELD(const void*, x)       /* [batch, height, width, inputs], or a packed image */                        \
  FIELD(int64_t, x_pitch)     /* elements from one pixel to the next; a packed image's pitch is its width */ \
  FIELD(int64_t, inputs)      /* 64 or 128 */                                                                \
  FIELD(const void*, weight)  /* [outputs, 9, inputs] */                                                     \
  FIELD(int64_t, outputs)     /* a multiple of 64 */                                                         \
  FIELD(const void*, bias)    /* or null */                                                                  \
  FIELD(const float*, affine) /* after the convolution; for a gradient, that of `saved`; or null */          \
  FIELD(int64_t, relu)        /* whether a ReLU follows the affine */                                        \
  FIELD(void*, out)                                                                                          \
  FIELD(int64_t, out_pitch)                                                                                  \
  FIELD(uint8_t*, winners)  /* which pixel of each pooling window won; or null */                            \
  FIELD(const void*, saved) /* for a gradient, the forward pass's input; or null */                          \
  FIELD(int64_t, saved_pitch)                                                                                \
  FIELD(float*, partials)          /* statistics or sums, two rows for each split; or null */                \
  FIELD(float*, counts)            /* the pixels in each row of statistics */                                \
  FIELD(const void*, first_weight) /* of the first convolution, [64, 3, 4, 4] */                             \
  FIELD(const void*, first_bias)                                                                             \
  FIELD(const float*, first_affine)                                                                          \
  FIELD(int64_t, batch)                                                                                      \
  FIELD(int64_t, height)                                                                                     \
  FIELD(int64_t, width)                                                                                      \
  FIELD(int64_t, splits)    /* how many blocks share the tiles of the same filters */                        \
  FIELD(int64_t, backwards) /* whether to take the last tile first */
DECLARE_ARGUMENTS(FIELDS);

constexpr int kWarpgroups = 2;
constexpr int kThreads = kWarpgroups * kWarpgroupThreads;
constexpr int kTaps = 9;
constexpr int kBlockFilters = 64;
constexpr int kTileRows = 16;
constexpr int kTileColumns = 8;
constexpr int kHaloColumns = kTileColumns + 2;
constexpr int kHaloPixels = kHaloColumns * (kTileRows + 2);
constexpr int kHaloWgmmas = 3;      // of 64 rows, that the first convolution needs to cover a halo tile
constexpr uint8_t kNoWinner = 255;  // the ReLU zeroed the whole window

constexpr int kFilterTileBytes = kBlockFilters * kRowBytes;
constexpr int kHaloBytes = kHaloWgmmas * 64 * kRowBytes;
constexpr int kStagingBytes = kTileRows * kTileColumns * kRowBytes;
static_assert(kHaloPixels * kRowBytes <= kHaloBytes);
static_assert(kTileColumns == 8, "a row of the tile is one group of eight rows of the B operand");

template <Mode MODE>
constexpr bool kPools = MODE == kPool || MODE == kFromImage;

// Shared memory, for SLABS slabs of 64 input channels:
//
//   0            the weight, [9 taps][SLABS] tiles of [64 filters, 64], 72 or 144 KB
//   kWorkers     2 warpgroups of | 2 / SLABS stages of halo [18 x 10, 64], padded, 24 KB | staging, 16 KB |
//   kBarriers    mbarriers: | weight | and 2 warpgroups of | halo stage 0 | halo stage 1 | saved |
//
// The staging tile, [16 x 8, 64], takes `saved`, and then the result over it. kFromImage needs only one stage, and
// keeps the first convolution's filters and affine in warpgroup 0's other one.
template <int SLABS>
struct Layout {
  static constexpr int kStages = 2 / SLABS;
  static constexpr int kWeightBytes = kTaps * SLABS * kFilterTileBytes;
  static constexpr int kWorkerBytes = kStages * kHaloBytes + kStagingBytes;
  static constexpr int kWorkerBarriers = 3;
  static constexpr int kBarrierCount = 1 + kWarpgroups * kWorkerBarriers;

  static constexpr int kWorkers = kWeightBytes;
  static constexpr int kFirstFilters = kWorkers + kHaloBytes;
  static constexpr int kFirstAffine = kFirstFilters + kFilterTileBytes;
  static constexpr int kBarriers = kWorkers + kWarpgroups * kWorkerBytes;
  static constexpr int kSharedBytes = kBarriers + 64;

  static_assert(kSharedBytes <= kMaxSharedBytes);
  static_assert(kBarriers + kBarrierCount * kMbarrierBytes <= kSharedBytes);
  static_assert(kFilterTileBytes % kSwizzleAlignment == 0);
  static_assert(kHaloBytes % kSwizzleAlignment == 0 && kStagingBytes % kSwizzleAlignment == 0);
  static_assert(kFilterTileBytes + kSlabAffineBytes <= kHaloBytes, "the first convolution fits in a stage");
};

struct Tile {
  int image, top, left;
};

// kFromImage's first convolution, with its affine and ReLU: [halo pixels, 64 filters]. A filter row is one wgmma deep:
// four pixels of four channels, the fourth of each unused.
template <class T>
struct FirstConv {
  uint32_t filters;  // in shared memory, as is the affine
  uint32_t affine;
  uint32_t a[kHaloWgmmas][3][4];  // [64 pixels][filter row] fragments

  // Lane t of four loads pixel t of a window whole, but a fragment wants its two pairs of channels eight columns apart.
  // So the filters' columns are put in that order.
  DEVICE void load_parameters(const Arguments& args) {
    constexpr int kPairsPerRow = kWgmmaK / 2;
    constexpr int kPairsPerFilter = 3 * kPairsPerRow;
    for (int i = threadIdx.x; i < kBlockFilters * kPairsPerFilter; i += kThreads) {
      const uint32_t pair = static_cast<const uint32_t*>(args.first_weight)[i];
      const int filter = i / kPairsPerFilter;
      const int filter_row = i % kPairsPerFilter / kPairsPerRow;
      const int chunk = filter_row * 2 + i % 2;
      const uint32_t chunk_address = filters + swizzled(filter, chunk);
      const int pixel = i % kPairsPerRow / 2;
      shared<uint32_t>(chunk_address + pixel * (2 * kElementBytes)) = pair;
    }
    if (threadIdx.x < kBlockFilters) {
      const Affine unbiased = Affine::load(args.first_affine, threadIdx.x, kBlockFilters);
      const Affine biased = unbiased.after_bias(static_cast<const T*>(args.first_bias), threadIdx.x);
      const uint32_t shifts = affine + kSlabAffineBytes / 2;
      shared<float>(affine + 4 * threadIdx.x) = biased.scale;
      shared<float>(shifts + 4 * threadIdx.x) = biased.shift;
    }
    fence_proxy_async();
    __syncthreads();
  }

  // Finds the `row` and `column` in the image of this thread's row e of wgmma m. False if it is padding.
  DEVICE static bool locate(const Arguments& args, const Tile& tile, int m, int e, int& row, int& column) {
    const int pixel = 64 * m + warp_in_warpgroup() * 16 + threadIdx.x % kWarpThreads / 4 + 8 * e;
    row = tile.top - 1 + pixel / kHaloColumns;
    column = tile.left - 1 + pixel % kHaloColumns;
    return pixel < kHaloPixels && unsigned(row) < unsigned(args.height) && unsigned(column) < unsigned(args.width);
  }

  // Loads a tile's windows from the packed image, whose pixels are 8 bytes and which has its padding, into `a`.
  DEVICE void load_windows(const Arguments& args, const Tile& tile) {
    const unsigned window_column = threadIdx.x % 4;
    const uint2* image =
        static_cast<const uint2*>(args.x) + tile.image * (args.height + 2) * args.x_pitch + window_column;
#pragma unroll
    for (int i = 0; i < 2 * kHaloWgmmas; ++i) {
      const int m = i / 2;
      const int e = i % 2;
      int row, column;
      const bool inside = locate(args, tile, m, e, row, column) && window_column < 3;
#pragma unroll
      for (int filter_row = 0; filter_row < 3; ++filter_row) {
        const uint2 pixel = inside ? image[(row + filter_row) * int(args.x_pitch) + column] : uint2{};
        a[m][filter_row][e] = pixel.x;
        a[m][filter_row][e + 2] = pixel.y;
      }
    }
  }

  // Convolves those windows into the halo tile at `halo`.
  DEVICE void compute_halo(const Arguments& args, const Tile& tile, uint32_t halo) {
    float accumulator[kHaloWgmmas][32];
#pragma unroll
    for (int m = 0; m < kHaloWgmmas; ++m) {
      fence_operand(a[m]);
      zero_accumulator(accumulator[m]);
    }
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 3 * kHaloWgmmas; ++i) {
      const int filter_row = i / kHaloWgmmas;
      const int m = i % kHaloWgmmas;
      wgmma<T>(accumulator[m], a[m][filter_row],
               advance_descriptor(make_descriptor(filters), filter_row * kWgmmaKBytes));
    }
    wgmma_commit_group();
    wgmma_wait_group<0>();
#pragma unroll
    for (int m = 0; m < kHaloWgmmas; ++m) {
      fence_operand(accumulator[m]);
      int row, column;
      const bool inside[] = {locate(args, tile, m, 0, row, column), locate(args, tile, m, 1, row, column)};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        uint32_t fragment[4];
        const auto pair = [&](int r) { return accumulator_pair(accumulator[m], k, r); };
        affine_relu_block<T, kSlabChannels>(fragment, affine, k, pair);
        // The second convolution's padding is zero after the activation.
#pragma unroll
        for (int r = 0; r < 4; ++r) fragment[r] = inside[r % 2] ? fragment[r] : 0;
        const int pixel = 64 * m + warp_in_warpgroup() * 16 + threadIdx.x % 16;
        const int chunk = 2 * k + threadIdx.x % kWarpThreads / 16;
        stmatrix(halo + swizzled(pixel, chunk), fragment);
      }
    }
    fence_proxy_async();
  }
};

// The pooling epilogue, straight from registers. accumulator[4 * row + 2 * e + c] is `channel + e` of a row of the
// tile, at column 2 * (lane % 4) + c; see `weight_map`.
template <class T>
DEVICE void store_pooled(const Arguments& args, const Tile& tile, const float (&accumulator)[64],
                         const Affine (&affine)[2], int channel) {
  const int height = args.height / 2;
  const int width = args.width / 2;
  const int column = tile.left / 2 + threadIdx.x % 4;
#pragma unroll
  for (int j = 0; j < kTileRows / 2; ++j) {
    float best[2];
    uint8_t winner[2] = {};
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int top_left = 8 * j + 2 * e;
      best[e] = affine[e](accumulator[top_left]);
#pragma unroll
      for (int tap = 1; tap < 4; ++tap) {
        const int tap_row = tap / 2;
        const int tap_column = tap % 2;
        const float value = affine[e](accumulator[top_left + 4 * tap_row + tap_column]);
        if (value > best[e] || value != value) winner[e] = tap;  // NaN wins, as in PyTorch
        best[e] = max_nan(best[e], value);
      }
      if (args.relu && best[e] <= 0) {
        best[e] = 0;
        winner[e] = kNoWinner;
      }
    }
    if (tile.top / 2 + j >= height || column >= width) continue;
    const int64_t pixel = (tile.image * height + tile.top / 2 + j) * width + column;
    *reinterpret_cast<uint32_t*>(static_cast<T*>(args.out) + pixel * args.out_pitch + channel) =
        pack<T>(best[0], best[1]);
    if (args.winners)
      *reinterpret_cast<uchar2*>(args.winners + pixel * args.outputs + channel) = {winner[0], winner[1]};
  }
}

template <class T, int SLABS, Mode MODE>
__global__ __launch_bounds__(kThreads, 1) void halo_conv(const __grid_constant__ CUtensorMap x,
                                                         const __grid_constant__ CUtensorMap weight,
                                                         const __grid_constant__ CUtensorMap out,
                                                         const __grid_constant__ CUtensorMap saved,
                                                         const Arguments arguments) {
  // ---- Set up
  using L = Layout<SLABS>;
  static_assert(MODE != kFromImage || L::kStages == 2, "the first convolution takes the second stage");
  Arguments args = arguments;
  if (MODE == kFromImage) args.winners = nullptr;  // it serves only inference, so their code is compiled out
  const int warpgroup = warp_index() / kWarpgroupWarps;
  const int lane = threadIdx.x % kWarpThreads;
  const bool is_leader = threadIdx.x % kWarpgroupThreads == 0;

  const uint32_t base = shared_base();
  const uint32_t halos = base + L::kWorkers + warpgroup * L::kWorkerBytes;
  const uint32_t staging = halos + L::kStages * kHaloBytes;
  const uint32_t weight_barrier = base + L::kBarriers;
  const uint32_t halo_barriers = weight_barrier + kMbarrierBytes + warpgroup * (L::kWorkerBarriers * kMbarrierBytes);
  const uint32_t saved_barrier = halo_barriers + 2 * kMbarrierBytes;

  const int filter_blocks = args.outputs / kBlockFilters;
  const int first_channel = blockIdx.x % filter_blocks * kBlockFilters;
  const int worker = blockIdx.x / filter_blocks * kWarpgroups + warpgroup;
  const int workers = kWarpgroups * args.splits;
  const int tiles_across = (int(args.width) + kTileColumns - 1) / kTileColumns;
  const int tiles_down = (int(args.height) + kTileRows - 1) / kTileRows;
  const int tiles = int(args.batch) * tiles_down * tiles_across;
  const auto tile_at = [&](int index) {
    const unsigned position = args.backwards ? tiles - 1 - index : index;
    const unsigned band = position / tiles_across;
    Tile tile;
    tile.image = band / tiles_down;
    tile.top = band % tiles_down * kTileRows;
    tile.left = position % tiles_across * kTileColumns;
    return tile;
  };
  // The worker's load n is slab n % SLABS of its tile n / SLABS.
  const auto load_halo = [&](int n) {
    if (MODE == kFromImage || !is_leader) return;
    const int index = worker + n / SLABS * workers;
    if (index >= tiles) return;
    const Tile tile = tile_at(index);
    const int stage = n % L::kStages;
    const uint32_t barrier = halo_barriers + kMbarrierBytes * stage;
    mbarrier_arrive_expect_tx(barrier, kHaloPixels * kRowBytes);
    tma_load(halos + stage * kHaloBytes, x, barrier, n % SLABS * kSlabChannels, tile.left - 1, tile.top - 1,
             tile.image);
  };
  if (threadIdx.x == 0) {
    for (int i = 0; i < L::kBarrierCount; ++i) mbarrier_init(base + L::kBarriers + kMbarrierBytes * i, 1);
    fence_proxy_async();
  }
  __syncthreads();
  griddep_wait_and_launch_dependents();

  // ---- Load the weight, the first halo tiles, and the affines of this thread's two channels
  if (threadIdx.x == 0) {
    mbarrier_arrive_expect_tx(weight_barrier, L::kWeightBytes);
    for (int i = 0; i < kTaps * SLABS; ++i) {
      tma_load(base + i * kFilterTileBytes, weight, weight_barrier, i * kSlabChannels, 0, 0, first_channel / 16);
    }
  }
  for (int n = 0; n < L::kStages; ++n) load_halo(n);
  const int channel = first_channel + warp_in_warpgroup() * 16 + lane / 4 * (kPools<MODE> ? 2 : 1);
  const int channel_step = kPools<MODE> ? 1 : 8;
  Affine affine[2];
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const Affine unbiased = Affine::load(args.affine, channel + e * channel_step, args.outputs);
    affine[e] = unbiased.after_bias(static_cast<const T*>(args.bias), channel + e * channel_step);
  }
  FirstConv<T> first_conv{base + L::kFirstFilters, base + L::kFirstAffine};
  if constexpr (MODE == kFromImage) {
    first_conv.load_parameters(args);
    if (worker < tiles) first_conv.load_windows(args, tile_at(worker));
  }
  Moments<2> moments;
  GradientSums sums[2];
  mbarrier_wait(weight_barrier, 0);

  for (int index = worker, iteration = 0; index < tiles; index += workers, ++iteration) {
    // ---- Reclaim the staging tile from the previous store, and start to load `saved` into it
    const Tile tile = tile_at(index);
    if (!kPools<MODE> && is_leader) {
      tma_store_wait_read();
      if (MODE == kGradient && args.saved) {
        mbarrier_arrive_expect_tx(saved_barrier, kStagingBytes);
        tma_load(staging, saved, saved_barrier, first_channel, tile.left, tile.top, tile.image);
      }
    }

    // ---- Mainloop: [64 filters, 16 x 8 pixels], summed over slabs and taps
    float accumulator[64];
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      const int n = iteration * SLABS + slab;
      const int stage = MODE == kFromImage ? 0 : n % L::kStages;
      if constexpr (MODE == kFromImage) {
        first_conv.compute_halo(args, tile, halos);
        sync_warpgroup(warpgroup);
        if (index + workers < tiles) first_conv.load_windows(args, tile_at(index + workers));
      } else {
        __syncwarp();
        const uint32_t barrier = halo_barriers + kMbarrierBytes * stage;
        const int phase = (n / L::kStages) & 1;
        mbarrier_wait(barrier, phase);
      }
      if (slab == 0) zero_accumulator(accumulator);
      const uint64_t filter_descriptor = make_descriptor(base + slab * kFilterTileBytes);
      const uint64_t halo_descriptor = make_descriptor(halos + stage * kHaloBytes, kHaloColumns * kRowBytes);
      constexpr int kWgmmasPerTap = kSlabChannels / kWgmmaK;
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kTaps * kWgmmasPerTap; ++k) {
        const int tap = k / kWgmmasPerTap;
        const int offset = k % kWgmmasPerTap * kWgmmaKBytes;
        const int first_pixel = tap / 3 * kHaloColumns + tap % 3;
        const uint64_t a = advance_descriptor(filter_descriptor, tap * SLABS * kFilterTileBytes + offset);
        const uint64_t b = advance_descriptor(halo_descriptor, first_pixel * kRowBytes + offset);
        wgmma<T>(accumulator, a, b);
      }
      wgmma_commit_group();
      wgmma_wait_group<0>();
      fence_operand(accumulator);
      sync_warpgroup(warpgroup);  // every warp has read the stage, so it can be refilled
      load_halo(n + L::kStages);
    }

    // ---- Epilogue with a pool
    if (kPools<MODE>) {
      store_pooled<T>(args, tile, accumulator, affine, channel);
      continue;
    }

    // ---- Epilogue through the staging tile. Pair r of block k is two pixels of row 2 * k + r / 2, of channel r % 2.
    __syncwarp();
    if (MODE == kGradient && args.saved) mbarrier_wait(saved_barrier, iteration & 1);
    const int columns_inside = int(args.width) - tile.left - lane % 4 * 2;  // from this thread's first
    const int rows_inside = int(args.height) - tile.top;
    const float lower_bound = args.relu ? 0.f : -INFINITY;
#pragma unroll
    for (int k = 0; k < kTileRows / 2; ++k) {
      uint32_t fragment[4] = {};
      if (MODE == kGradient && args.saved) ldmatrix<kTranspose>(fragment, transposed_block_address(staging, k));
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const float2 value = accumulator_pair(accumulator, k, r);
        if constexpr (MODE == kGradient) {
          const bool row_inside = 2 * k + r / 2 < rows_inside;
          float2 g;
          g.x = row_inside && columns_inside > 0 ? value.x : 0.f;
          g.y = row_inside && columns_inside > 1 ? value.y : 0.f;
          fragment[r] = sums[r % 2].backpropagate<T>(g, fragment[r], affine[r % 2], args.relu, /*addend_pair=*/0);
        } else {
          const float low = max_nan(affine[r % 2](value.x), lower_bound);
          const float high = max_nan(affine[r % 2](value.y), lower_bound);
          fragment[r] = pack<T>(low, high);
        }
      }
      stmatrix<kTranspose>(transposed_block_address(staging, k), fragment);
      if (MODE == kStore && args.partials) {
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const float2 first = unpack<T>(fragment[2 * j]);  // of the thread's two channels
          const float2 second = unpack<T>(fragment[2 * j + 1]);
          const bool row_inside = 2 * k + j < rows_inside;
          moments.add({first.x, second.x}, row_inside && columns_inside > 0);
          moments.add({first.y, second.y}, row_inside && columns_inside > 1);
        }
      }
    }
    fence_proxy_async();
    sync_warpgroup(warpgroup);
    if (is_leader) tma_store(out, staging, first_channel, tile.left, tile.top, tile.image);
  }

  // ---- Finish: store this worker's statistics or sums
  if (kPools<MODE>) return;
  __syncwarp();
  if (MODE == kStore && args.partials) {
    moments.store</*LANES=*/4>(args.partials, args.counts, worker, channel, channel_step, args.outputs);
  }
  if (MODE == kGradient && args.partials) {
    sums[0].store(args.partials, worker, channel, args.outputs);
    sums[1].store(args.partials, worker, channel + channel_step, args.outputs);
  }
  if (is_leader) tma_store_wait();
}

// A box is one slab of a tile, with a `border` of pixels on every side.
CUtensorMap image_map(const Arguments& args, const void* data, int64_t channels, int64_t pitch, int border) {
  const Axis slab{channels, 1, kSlabChannels};
  const Axis columns{args.width, pitch, kTileColumns + 2 * border};
  const Axis rows{args.height, args.width * pitch, kTileRows + 2 * border};
  const Axis images{args.batch, args.height * args.width * pitch, 1};
  return tiled_map(data, {slab, columns, rows, images});
}

// A box is one slab of one tap of 64 filters. Row 16 * w + 8 * e + i of it is the filter of that number. For a pool it
// is filter 16 * w + 2 * i + e instead, so that a thread's two channels are neighbours and can be stored as a pair.
CUtensorMap weight_map(const Arguments& args, int slabs, bool pools) {
  const int64_t filter_elements = kTaps * slabs * kSlabChannels;
  const Axis elements{filter_elements, 1, kSlabChannels};
  const Axis i{8, (pools ? 2 : 1) * filter_elements, 8};
  const Axis e{2, (pools ? 1 : 8) * filter_elements, 2};
  const Axis w{args.outputs / 16, 16 * filter_elements, kBlockFilters / 16};
  return tiled_map(args.weight, {elements, i, e, w});
}

template <class T>
struct Launcher {
  template <int SLABS, Mode MODE>
  static void launch_variant(const Arguments& args, cudaStream_t stream) {
    const auto x = image_map(args, MODE == kFromImage ? nullptr : args.x, args.inputs, args.x_pitch, /*border=*/1);
    const auto weight = weight_map(args, SLABS, kPools<MODE>);
    const auto out = image_map(args, kPools<MODE> ? nullptr : args.out, args.outputs, args.out_pitch, /*border=*/0);
    const auto saved = image_map(args, args.saved, args.outputs, args.saved_pitch, /*border=*/0);
    const int64_t blocks = args.outputs / kBlockFilters * args.splits;
    launch<halo_conv<T, SLABS, MODE>>(blocks, kThreads, Layout<SLABS>::kSharedBytes, stream, x, weight, out, saved,
                                      args);
  }

  template <int SLABS>
  static void launch_by_mode(const Arguments& args, cudaStream_t stream) {
    if (args.mode == kStore) {
      launch_variant<SLABS, kStore>(args, stream);
    } else if (args.mode == kPool) {
      launch_variant<SLABS, kPool>(args, stream);
    } else {
      launch_variant<SLABS, kGradient>(args, stream);
    }
  }

  static void run(const Arguments& args, cudaStream_t stream) {
    if (args.mode == kFromImage) {
      launch_variant<1, kFromImage>(args, stream);
    } else if (args.inputs == kSlabChannels) {
      launch_by_mode<1>(args, stream);
    } else {
      launch_by_mode<2>(args, stream);
    }
  }
};

const Registration registration = register_kernel<Arguments, Launcher>("hopper_halo_conv");

}  // namespace
}  // namespace bbkernels
