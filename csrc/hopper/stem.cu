// DenseNet's 7x7 stem of 64 filters on a packed image: with its BN, ReLU and max pool, or bare with statistics.
//
// Two pixels of four channels are one 16-byte chunk, and the stride is two pixels. So a line of the image already is
// the im2col matrix of a filter row: the window of column c is chunks c to c + 3. The filters are the A operand and
// stay in registers. A block is one warpgroup, and takes items in turn, each a band of rows in a strip of 64 columns.
#include "../common/epilogues.cuh"
#include "../common/launch.cuh"
#include "../common/registration.h"

namespace bbkernels {
namespace {

#define FIELDS(FIELD)                                                                     \
  FIELD(int64_t, bfloat16)                                                                \
  FIELD(const void*, image) /* [batch, image_height, image_width, 4], with its padding */ \
  FIELD(int64_t, image_height)                                                            \
  FIELD(int64_t, image_width)                                                             \
  FIELD(const void*, weight)  /* [64, 7, 8, 4] */                                         \
  FIELD(const float*, affine) /* present if the result is pooled */                       \
  FIELD(void*, out)                                                                       \
  FIELD(int64_t, out_pitch) /* elements from one pixel to the next */                     \
  FIELD(float*, partials)   /* statistics, a row for each block; or null */               \
  FIELD(float*, counts)     /* the pixels in each of those rows */                        \
  FIELD(int64_t, batch)                                                                   \
  FIELD(int64_t, height) /* of the convolution's result */                                \
  FIELD(int64_t, width)  /* of the convolution's result */                                \
  FIELD(int64_t, band)   /* rows of `out` in an item */                                   \
  FIELD(int64_t, blocks)
DECLARE_ARGUMENTS(FIELDS);

constexpr int kThreads = kWarpgroupThreads;
constexpr int kBlocksPerSm = 3;
constexpr int kFilters = 64;
constexpr int kFilterRows = 7;
constexpr int kWgmmas = 2 * kFilterRows;             // for a row of results: a filter row is 8 pixels of 4 channels
constexpr int kFilterPairs = kWgmmas * kWgmmaK / 2;  // 32-bit words in one filter
constexpr int kStripColumns = 64;                    // of the convolution's result
constexpr int kPooledColumns = 31;                   // the whole 3x3 windows of stride 2 in a strip
constexpr int kMaxRows = 15;                         // of the convolution's result in an item
constexpr int kExtraLines = kFilterRows - 2;         // n rows of results read 2 * n lines of the image and these

// Shared memory, not swizzled:
//
//   0  up to 35 lines of | 67 chunks of two pixels | the same chunks with their second pixel zeroed |
//
// A window of seven pixels ends halfway through its last chunk. That chunk is read from the second copy, or a NaN
// beside the window would reach the output.
constexpr int kLineChunks = kStripColumns + 3;
constexpr int kCopyBytes = kLineChunks * kChunkBytes;
constexpr int kLineBytes = 2 * kCopyBytes;
constexpr int kMaxLines = 2 * kMaxRows + kExtraLines;
constexpr int kSharedBytes = kMaxLines * kLineBytes;

static_assert(kBlocksPerSm * (kSharedBytes + kReservedSharedBytes) <= kSharedBytesPerSm);
static_assert(2 * kPooledColumns + 1 <= kStripColumns);

template <class T, bool POOLS>
__global__ __launch_bounds__(kThreads, kBlocksPerSm) void stem(const Arguments args) {
  // ---- Set up
  const uint32_t base = shared_base();
  const int lane = threadIdx.x % kWarpThreads;
  const int channel = threadIdx.x / kWarpThreads * 16 + lane / 4 * 2;  // the thread has this one and the next
  const int height = args.height;
  const int width = args.width;
  const int band = args.band;
  const int out_height = POOLS ? (height + 1) / 2 : height;
  const int out_width = POOLS ? (width + 1) / 2 : width;
  constexpr int kOutColumns = POOLS ? kPooledColumns : kStripColumns;
  const int strips = (out_width + kOutColumns - 1) / kOutColumns;
  const int bands = (out_height + band - 1) / band;
  griddep_wait_and_launch_dependents();

  // ---- Load the filters, in an order that makes the thread's two rows of the product neighbouring channels
  uint32_t filters[kWgmmas][4];
#pragma unroll
  for (int i = 0; i < 4 * kWgmmas; ++i) {
    const int k = i / 4;
    const int r = i % 4;
    const int filter = channel + r % 2;
    const int chunk = i / 2;
    filters[k][r] = static_cast<const uint32_t*>(args.weight)[filter * kFilterPairs + chunk * 4 + lane % 4];
  }
  const Affine affine[] = {Affine::load(args.affine, channel, kFilters),
                           Affine::load(args.affine, channel + 1, kFilters)};
  Moments<2> moments;

  for (int item = blockIdx.x; item < int(args.batch) * bands * strips; item += gridDim.x) {
    // ---- Locate the item in `out`, and then in the convolution's result
    const int image = item / (bands * strips);
    const int out_top = item / strips % bands * band;
    const int out_left = item % strips * kOutColumns;
    const int out_rows = min(band, out_height - out_top);
    const int top = POOLS ? 2 * out_top - 1 : out_top;
    const int left = POOLS ? 2 * out_left - 1 : out_left;
    const int rows = POOLS ? 2 * out_rows + 1 : out_rows;

    // ---- Load its lines of the image, once the previous item's have been read
    __syncthreads();
    for (int i = threadIdx.x; i < (2 * rows + kExtraLines) * kLineChunks; i += kThreads) {
      const int line = 2 * top + i / kLineChunks;
      const int chunk = left + i % kLineChunks;
      const bool inside = in_range(line, args.image_height) && in_range(chunk, args.image_width / 2);
      const uint4* from = static_cast<const uint4*>(args.image);
      from += inside ? (image * args.image_height + line) * (args.image_width / 2) + chunk : 0;
      const uint32_t to = base + i / kLineChunks * kLineBytes + i % kLineChunks * kChunkBytes;
      cp_async(to, from, inside ? kChunkBytes : 0);
      cp_async(to + kCopyBytes, from, inside ? kChunkBytes / 2 : 0);
    }
    cp_async_wait_all();
    fence_proxy_async();
    __syncthreads();

    uint32_t column_max[16] = {};  // over the pool's rows so far; zero loses to anything that has been through a ReLU
    const int64_t first_pixel = (int64_t(image) * out_height + out_top) * out_width + out_left;
    T* const out = static_cast<T*>(args.out) + first_pixel * args.out_pitch + channel;
    const auto store = [&](int row, int column, uint32_t pair) {
      if (out_left + column < out_width) {
        const int64_t pixel = int64_t(row) * out_width + column;
        *reinterpret_cast<uint32_t*>(out + pixel * args.out_pitch) = pair;
      }
    };
    for (int row = 0; row < rows; ++row) {
      // ---- Convolve one row: [64 filters, 64 columns]
      float accumulator[32];
      zero_accumulator(accumulator);
      const uint32_t line = base + 2 * row * kLineBytes;
      const uint64_t window_halves[] = {
          make_descriptor<kChunkBytes>(line, 8 * kChunkBytes, kChunkBytes),
          make_descriptor<kChunkBytes>(line + 2 * kChunkBytes, 8 * kChunkBytes, kCopyBytes + kChunkBytes),
      };
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kWgmmas; ++k) {
        const int filter_row = k / 2;
        wgmma<T>(accumulator, filters[k], advance_descriptor(window_halves[k % 2], filter_row * kLineBytes));
      }
      wgmma_commit_group();
      wgmma_wait_group<0>();
      fence_operand(accumulator);

      // ---- Pack the two channels of each of the thread's 16 columns. Without a pool, store and measure them.
      uint32_t values[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int j = i / 2;
        const int c = i % 2;
        const int column = 8 * j + lane % 4 * 2 + c;
        const float low = accumulator[4 * j + c];
        const float high = accumulator[4 * j + 2 + c];
        const bool inside = in_range(top + row, height) && in_range(left + column, width);
        if constexpr (POOLS) {
          values[i] = inside ? pack_relu<T>(affine[0](low), affine[1](high)) : 0;
          column_max[i] = max_nan_pair<T>(column_max[i], values[i]);
        } else {
          values[i] = pack<T>(low, high);
          store(row, column, values[i]);
          const float2 rounded = unpack<T>(values[i]);
          if (args.partials) moments.add({rounded.x, rounded.y}, inside);
        }
      }

      // ---- Pool. An even row ends one row of windows and starts the next.
      if (POOLS && row % 2 == 0 && row > 0) {
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          // A thread has two columns of a window, and the next of four lanes has the third. The last lane's comes from
          // the first lane's next eight columns.
          const bool wraps = lane % 4 == 0 && j < 7;
          const uint32_t offered = wraps ? column_max[(2 * j + 2) % 16] : column_max[2 * j];
          const uint32_t third = __shfl_sync(kAllLanes, offered, lane + 1, 4);
          if (4 * j + lane % 4 < kOutColumns) {
            const int out_row = row / 2 - 1;
            const int out_column = 4 * j + lane % 4;
            const uint32_t first_two = max_nan_pair<T>(column_max[2 * j], column_max[2 * j + 1]);
            store(out_row, out_column, max_nan_pair<T>(first_two, third));
          }
        }
#pragma unroll
        for (int i = 0; i < 16; ++i) column_max[i] = values[i];
      }
    }
  }

  // ---- Finish
  if (!POOLS && args.partials) {
    moments.store</*LANES=*/4>(args.partials, args.counts, blockIdx.x, channel, /*channel_step=*/1, kFilters);
  }
}

template <class T>
struct Launcher {
  static void run(const Arguments& args, cudaStream_t stream) {
    if (args.affine) {
      launch<stem<T, /*POOLS=*/true>>(args.blocks, kThreads, kSharedBytes, stream, args);
    } else {
      launch<stem<T, /*POOLS=*/false>>(args.blocks, kThreads, kSharedBytes, stream, args);
    }
  }
};

const Registration registration = register_kernel<Arguments, Launcher>("hopper_stem");

}  // namespace
}  // namespace bbkernels
