// A dense layer of growth 32 in one kernel: BN-ReLU-1x1, BN-ReLU-3x3, with the bottleneck kept in shared
// memory. Without its first weight it is the 3x3 alone on a stored bottleneck, as training needs.
//
// The batch is a stack of lines. A block walks down a strip of it, a few lines a round, and keeps the two
// lines before them in a ring. For the 3x3 a warp gathers 16 pixels once for each filter row and multiplies
// them by all three columns at once. Neighbouring lanes then trade results, which finishes 14 pixels.
#include "launch.cuh"
#include "parts.cuh"

namespace bbkernels {
namespace {

struct Arguments {
  int64_t bfloat16;
  const void* x;
  int64_t x_pitch, channels;
  int64_t settled;  // channels that were complete before the previous kernel started
  const float* before;
  const void* narrowing;  // [128, channels]
  const float* between;
  const void* growing;  // [32, 9, 128]
  void* out;
  int64_t out_pitch;
  float *partials, *counts;  // a row for each warp
  int64_t lines, height, width;
  int64_t strip, rows;   // columns and lines of a round
  int64_t strips, span;  // a block owns `span` lines of one strip
  int64_t backwards, ahead;
};

constexpr int kPixels = 112, kWarps = 8, kThreads = 32 * kWarps + 32;
constexpr int kFilterBytes = 32 * 9 * 128 * 2;
// Even and odd pixels lie apart, and rows are padded, so that eight rows of either order miss each other's banks.
constexpr int kRowBytes = 272, kOddRows = 113 * kRowBytes + 48, kZeroPixel = 2 * kPixels,
              kLinesBytes = kOddRows + kPixels * kRowBytes;

template <bool NARROWS>
struct Layout {
  static constexpr int kAffine = kPixels * 128 + (NARROWS ? 128 * 128 : 0);
  using Input = Ring<NARROWS ? 3 : 6, kAffine + 1024>;
  static constexpr int kFilters = Input::kBytes, kLines = kFilters + kFilterBytes, kBetween = kLines + kLinesBytes;
  static constexpr int kBarriers = kBetween + 1024, kLoaded = kBarriers + Input::kBarrierBytes, kBytes = kLoaded + 8;
};

template <class T, bool NARROWS>
__global__ __launch_bounds__(kThreads, 1) void dense_layer(const __grid_constant__ CUtensorMap x,
                                                           const __grid_constant__ CUtensorMap before,
                                                           const __grid_constant__ CUtensorMap narrowing,
                                                           const __grid_constant__ CUtensorMap growing,
                                                           const Arguments p) {
  using L = Layout<NARROWS>;
  const uint32_t base = shared_base(), loaded = base + L::kLoaded;
  typename L::Input input{base, base + L::kBarriers};
  const auto pixel_address = [&](int pixel) {
    return base + L::kLines + (pixel >> 1) * kRowBytes + (pixel & 1) * kOddRows;
  };
  const int warp = warp_index(), lane = threadIdx.x % 32;
  const int strip = p.strip, rows = p.rows, height = p.height, width = p.width, chunks = (int(p.channels) + 63) / 64;
  const int left = blockIdx.x % int(p.strips) * (strip - 2), top = blockIdx.x / int(p.strips) * int(p.span);
  const int span = min(int(p.span), int(p.lines) - top), rounds = (span + 1 + rows) / rows;
  // Step s of the walk is line `origin + s * direction`. Loading runs one step ahead of it and starts at -1.
  const int direction = p.backwards ? -1 : 1, origin = p.backwards ? top + span - 1 : top;

  if (threadIdx.x == 0) input.init(), barrier_init(loaded, 1), publish_shared();
  if (threadIdx.x < 16) shared<uint4>(pixel_address(kZeroPixel) + 16 * threadIdx.x) = {};
  __syncthreads();
  // The previous layer wrote only the last channels, so the others can be multiplied while it runs.
  if (!p.settled) await_inputs();

  if (warp == kWarps) {
    if (lane != 0) return;
    const auto first_line = [&](int round) {
      return p.backwards ? origin + 2 - (round + 1) * rows : origin - 1 + round * rows;
    };
    int ahead_round = p.ahead / chunks, ahead_chunk = p.ahead % chunks;
    bool waited = !p.settled;
    for (int round = 0; round < rounds; ++round) {
      for (int chunk = 0; chunk < chunks; ++chunk, input.next()) {
        if (!waited && min(64 * chunk + 64, int(p.channels)) > p.settled) await_inputs(), waited = true;
        input.await_empty();
        barrier_expect(input.full(), rows * strip * 128 + (NARROWS ? 128 * 128 : 0) + 512);
        tma_load(input.buffer(), x, input.full(), 64 * chunk, left, first_line(round));
        if (NARROWS) tma_load(input.buffer() + kPixels * 128, narrowing, input.full(), 64 * chunk, 0);
        tma_load(input.buffer() + L::kAffine, before, input.full(), 64 * chunk, 0);
        if (p.ahead && ahead_round < rounds) tma_prefetch(x, 64 * ahead_chunk, left, first_line(ahead_round));
        if (++ahead_chunk == chunks) ahead_chunk = 0, ++ahead_round;
        if (round + chunk > 0) continue;
        barrier_expect(loaded, kFilterBytes);
        for (int i = 0; i < 18; ++i)  // [filter row][half of the channels][filter column]
          tma_load(base + L::kFilters + i * 4096, growing, loaded, (i / 6 * 3 + i % 3) * 128 + i / 3 % 2 * 64, 0, 0, 0);
      }
    }
    return;
  }

  if (NARROWS) shared<float>(base + L::kBetween + 4 * threadIdx.x) = p.between[threadIdx.x];

  // The pixel whose row this lane addresses when the warp stores the bottleneck, and when it gathers.
  const int stored = 16 * warp + lane % 16, stored_line = p.backwards ? rows - 1 - stored / strip : stored / strip;
  const int gathered = 14 * warp - 1 + lane % 8 * 2 + lane / 8 % 2;
  const bool gathers = gathered >= 0 && gathered < rows * strip;
  const int gathered_line = gathered / strip, gathered_column = gathered % strip, stored_column = stored % strip;
  // The thread's two neighbouring results.
  int line[2], column[2];
  bool mine[2];
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const int position = lane / 4 * 2 + e, pixel = 14 * warp - 1 + position, within = pixel % strip;
    line[e] = pixel / strip, column[e] = left + within;
    mine[e] = position >= 1 && position <= 14 && line[e] < rows && column[e] < width && (within > 0 || left == 0) &&
              (within < strip - 1 || column[e] == width - 1);
  }
  const auto wrapped = [&](int slot) { return slot < 0 ? slot + rows + 2 : slot >= rows + 2 ? slot - rows - 2 : slot; };

  Moments<8> moments;
  for (int round = 0, slot = 0; round < rounds; ++round, slot = wrapped(slot + rows)) {
    uint32_t bottleneck[2][4][4];
    float wide[64];
    if constexpr (NARROWS) {
      narrow<T, kPixels>(wide, input, chunks, warp);
    } else {
#pragma unroll
      for (auto& half : bottleneck) {
        input.await_full();
        if (warp < kWarps - 1) load_activated<T>(half, input.buffer(), input.buffer() + L::kAffine, warp);
        input.release();
      }
    }
    sync_threads(1, 32 * kWarps);  // the last round has read the lines that this one replaces
    if (warp < kWarps - 1) {
      const int pixel =
          stored < rows * strip ? wrapped(slot + stored_line) * strip + stored_column : stored + 2 * strip;
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        auto& block = bottleneck[k / 4][k % 4];
        if constexpr (NARROWS)
          activate_block<T, 512>(block, base + L::kBetween + 64 * k,
                                 [&](int r) { return float2{wide[8 * k + 2 * r], wide[8 * k + 2 * r + 1]}; });
        store_matrices(pixel_address(pixel) + 32 * k + lane / 16 * 16, block);
      }
    }
    sync_threads(1, 32 * kWarps);

    const int first_step = round * rows - 2;
    const int row = unsigned(origin + (first_step + gathered_line) * direction) % unsigned(height);
    float thin[48];
    uint32_t a[2][4][4];
    clear(thin);
    barrier_wait(loaded, 0);
#pragma unroll
    for (int part = 0; part < 6; ++part) {
      const int down = part / 2 - 1;
      const bool inside = gathers && unsigned(row + down) < unsigned(height);
      const int pixel =
          inside ? wrapped(slot + gathered_line - 1 + down * direction) * strip + gathered_column : kZeroPixel;
      if (part >= 2) await_products<1>();
#pragma unroll
      for (int k = 0; k < 4; ++k)
        load_matrices(a[part % 2][k], pixel_address(pixel) + part % 2 * 128 + 32 * k + lane / 16 * 16);
      begin_products();
#pragma unroll
      for (int k = 0; k < 4; ++k)
        multiply<T>(thin, a[part % 2][k], advance(matrix(base + L::kFilters), part * 3 * 4096 + 32 * k));
      commit_products();
    }
    await_products<0>(), pin(thin);

    // The filters were loaded in an order that gives a thread eight neighbouring channels.
    float out[2][8];
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      const int even = c / 2 * 4 + c % 2, odd = even + 2;
      const float from_left[] = {__shfl_up_sync(~0u, thin[odd], 4), thin[even]};
      const float from_right[] = {thin[32 + odd], __shfl_down_sync(~0u, thin[32 + even], 4)};
#pragma unroll
      for (int e = 0; e < 2; ++e)
        out[e][c] = thin[16 + even + 2 * e] + (column[e] > 0 ? from_left[e] : 0.f) +
                    (column[e] < width - 1 ? from_right[e] : 0.f);
    }
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int step = first_step + line[e];
      const bool valid = mine[e] && unsigned(step) < unsigned(span);
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        pairs[j] = pack<T>(out[e][2 * j], out[e][2 * j + 1]);
        const float2 rounded = unpack<T>(pairs[j]);
        out[e][2 * j] = rounded.x, out[e][2 * j + 1] = rounded.y;
      }
      T* target = static_cast<T*>(p.out) + int64_t((origin + step * direction) * width + column[e]) * p.out_pitch +
                  lane % 4 * 8;
      if (valid) *reinterpret_cast<uint4*>(target) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      if (!NARROWS && p.partials) moments.add(out[e], valid);
    }
  }
  if (!NARROWS && p.partials)
    moments.store<4, 32>(p.partials, p.counts, blockIdx.x * kWarps + warp, lane % 4 * 8, 1, 32);
}

template <class T>
struct Launcher {
  template <bool NARROWS>
  static void start(const Arguments& p, cudaStream_t stream) {
    const auto x =
        tile_map(p.x, {{p.channels, 1, 64}, {p.width, p.x_pitch, p.strip}, {p.lines, p.width * p.x_pitch, p.rows}});
    const auto growing = tile_map(p.growing, {{1152, 1, 64}, {2, 1152, 2}, {4, 8 * 1152, 4}, {4, 2 * 1152, 4}});
    launch<dense_layer<T, NARROWS>>(p.strips * ((p.lines + p.span - 1) / p.span), kThreads, Layout<NARROWS>::kBytes,
                                    stream, x, affine_map(p.before, p.channels),
                                    matrix_map(p.narrowing, 128, p.channels, p.channels, 128), growing, p);
  }
  static void run(const Arguments& p, cudaStream_t stream) { (p.narrowing ? start<true> : start<false>)(p, stream); }
};

}  // namespace

const NativeKernel kDenseLayer = native_kernel<Arguments, Launcher>();

}  // namespace bbkernels
