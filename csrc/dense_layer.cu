// A dense layer of growth 32 in one kernel: BN-ReLU-1x1, BN-ReLU-3x3, with the bottleneck kept in shared
// memory. Without its first weight it is the 3x3 alone on a stored bottleneck, as training needs.
//
// The batch is a stack of lines. A block walks down a strip of it, a few lines a round, and keeps the two
// lines before them in a ring. For the 3x3 a warp gathers 16 pixels once for each filter row and multiplies
// them by all three columns at once. Neighbouring lanes then trade results, which finishes 14 pixels.
// Eight warps fill the ring and eight others read it, so one team's epilogue hides behind the other's products.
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

constexpr int kPixels = 112, kWarps = 8, kTeams = 2 * 32 * kWarps, kThreads = kTeams + 128;
enum Signal { kLinesFull = 1, kLinesFree, kTableFull };
constexpr int kBlocks = 4;  // of 16 channels, gathered at a time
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

// This block's share. Step s of its walk is line `origin + s * direction`.
// Loading starts at step -1, and results lag one step behind it.
struct Walk {
  int strip, rows, left, span, rounds, origin, direction;
  uint32_t lines;

  DEVICE Walk(const Arguments& p, uint32_t lines)
      : strip(p.strip), rows(p.rows), direction(p.backwards ? -1 : 1), lines(lines) {
    const int top = blockIdx.x / int(p.strips) * int(p.span);
    left = blockIdx.x % int(p.strips) * (strip - 2), span = min(int(p.span), int(p.lines) - top);
    rounds = (span + 1 + rows) / rows, origin = p.backwards ? top + span - 1 : top;
  }
  DEVICE int first_line(int round) const {
    return direction < 0 ? origin + 2 - (round + 1) * rows : origin - 1 + round * rows;
  }
  DEVICE int wrapped(int slot) const { return slot < 0 ? slot + rows + 2 : slot >= rows + 2 ? slot - rows - 2 : slot; }
  DEVICE uint32_t address(int pixel) const { return lines + (pixel >> 1) * kRowBytes + (pixel & 1) * kOddRows; }
};

struct Maps {
  CUtensorMap x, before, narrowing, growing;
};

template <bool NARROWS, class L = Layout<NARROWS>>
DEVICE void load(const Arguments& p, const Maps& maps, const Walk& walk, typename L::Input input) {
  const uint32_t loaded = shared_base() + L::kLoaded;
  const int chunks = (int(p.channels) + 63) / 64;
  int ahead_round = int(p.ahead) / chunks, ahead_chunk = int(p.ahead) % chunks;
  bool waited = !p.settled;
  for (int round = 0; round < walk.rounds; ++round) {
    for (int chunk = 0; chunk < chunks; ++chunk, input.next()) {
      if (!waited && min(64 * chunk + 64, int(p.channels)) > int(p.settled)) await_inputs(), waited = true;
      input.await_empty();
      barrier_expect(input.full(), walk.rows * walk.strip * 128 + (NARROWS ? 128 * 128 : 0) + 512);
      tma_load(input.buffer(), maps.x, input.full(), 64 * chunk, walk.left, walk.first_line(round));
      if (NARROWS) tma_load(input.buffer() + kPixels * 128, maps.narrowing, input.full(), 64 * chunk, 0);
      tma_load(input.buffer() + L::kAffine, maps.before, input.full(), 64 * chunk, 0);
      if (p.ahead && ahead_round < walk.rounds)
        tma_prefetch(maps.x, 64 * ahead_chunk, walk.left, walk.first_line(ahead_round));
      if (++ahead_chunk == chunks) ahead_chunk = 0, ++ahead_round;
      if (round + chunk > 0) continue;
      barrier_expect(loaded, kFilterBytes);
      for (int i = 0; i < 18; ++i)  // [filter row][half of the channels][filter column]
        tma_load(shared_base() + L::kFilters + i * 4096, maps.growing, loaded,
                 (i / 6 * 3 + i % 3) * 128 + i / 3 % 2 * 64, 0, 0, 0);
    }
  }
}

// Puts each round's activated bottleneck into the ring. The eighth warp has no pixels, and only keeps its group whole.
template <class T, bool NARROWS, class L = Layout<NARROWS>>
DEVICE void fill(const Arguments& p, const Walk& walk, typename L::Input input, int warp) {
  const uint32_t between = shared_base() + L::kBetween;
  const int lane = threadIdx.x % 32, stored = 16 * warp + lane % 16, column = stored % walk.strip;
  const int line = walk.direction < 0 ? walk.rows - 1 - stored / walk.strip : stored / walk.strip;
  if (NARROWS) {
    shared<float>(between + 4 * (32 * warp + lane)) = p.between[32 * warp + lane];
    sync_threads(kTableFull, 32 * kWarps);
  }
  for (int round = 0, slot = 0; round < walk.rounds; ++round, slot = walk.wrapped(slot + walk.rows)) {
    uint32_t bottleneck[2][4][4];
    if constexpr (NARROWS) {
      float wide[64];
      narrow<T, kPixels>(wide, input, (int(p.channels) + 63) / 64, warp);
#pragma unroll
      for (int k = 0; k < 8; ++k)
        activate_block<T, 512>(bottleneck[k / 4][k % 4], between + 64 * k,
                               [&](int r) { return float2{wide[8 * k + 2 * r], wide[8 * k + 2 * r + 1]}; });
    } else {
#pragma unroll
      for (auto& half : bottleneck) {
        input.await_full();
        if (warp < kWarps - 1) load_activated<T>(half, input.buffer(), input.buffer() + L::kAffine, warp);
        input.release();
      }
    }
    if (round > 0) sync_threads(kLinesFree, kTeams);
    const int pixel =
        stored < walk.rows * walk.strip ? walk.wrapped(slot + line) * walk.strip + column : stored + 2 * walk.strip;
    if (warp < kWarps - 1) {
#pragma unroll
      for (int k = 0; k < 8; ++k)
        store_matrices(walk.address(pixel) + 32 * k + lane / 16 * 16, bottleneck[k / 4][k % 4]);
    }
    signal_threads(kLinesFull, kTeams);
  }
}

// The 3x3 convolution of the ring.
template <class T, bool NARROWS, class L = Layout<NARROWS>>
DEVICE void grow(const Arguments& p, const Walk& walk, int warp) {
  const int lane = threadIdx.x % 32, height = p.height, width = p.width;
  // The pixel whose row this lane addresses. The order gives each thread two neighbouring results.
  const int gathered = 14 * warp - 1 + lane % 8 * 2 + lane / 8 % 2;
  const bool gathers = gathered >= 0 && gathered < walk.rows * walk.strip;
  const int gathered_line = gathered / walk.strip, gathered_column = gathered % walk.strip;
  int line[2], column[2];
  bool mine[2];
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const int position = lane / 4 * 2 + e, pixel = 14 * warp - 1 + position, within = pixel % walk.strip;
    line[e] = pixel / walk.strip, column[e] = walk.left + within;
    mine[e] = position >= 1 && position <= 14 && line[e] < walk.rows && column[e] < width &&
              (within > 0 || walk.left == 0) && (within < walk.strip - 1 || column[e] == width - 1);
  }
  Moments<8> moments;
  barrier_wait(shared_base() + L::kLoaded, 0);
  for (int round = 0, slot = 0; round < walk.rounds; ++round, slot = walk.wrapped(slot + walk.rows)) {
    const int first_step = round * walk.rows - 2;
    const int row = unsigned(walk.origin + (first_step + gathered_line) * walk.direction) % unsigned(height);
    float thin[48];
    uint32_t a[2][kBlocks][4];
    clear(thin);
    sync_threads(kLinesFull, kTeams);
#pragma unroll
    for (int first = 0; first < 24; first += kBlocks) {
      const int down = first / 8 - 1;
      const bool inside = gathers && unsigned(row + down) < unsigned(height);
      const int pixel =
          inside ? walk.wrapped(slot + gathered_line - 1 + down * walk.direction) * walk.strip + gathered_column
                 : kZeroPixel;
      auto& blocks = a[first / kBlocks % 2];
      if (first >= 2 * kBlocks) await_products<1>();
#pragma unroll
      for (int i = 0; i < kBlocks; ++i)
        load_matrices(blocks[i], walk.address(pixel) + (first + i) % 8 * 32 + lane / 16 * 16);
      begin_products();
#pragma unroll
      for (int k = first; k < first + kBlocks; ++k)
        multiply<T>(thin, blocks[k - first],
                    advance(matrix(shared_base() + L::kFilters), k / 4 * 3 * 4096 + k % 4 * 32));
      commit_products();
    }
    if (round + 1 < walk.rounds) signal_threads(kLinesFree, kTeams);
    await_products<0>(), pin(thin);

    // The filters were loaded in an order that gives a thread eight neighbouring channels.
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      float out[8];
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        const int even = c / 2 * 4 + c % 2, odd = even + 2;
        const float from_left = e == 0 ? __shfl_up_sync(~0u, thin[odd], 4) : thin[even];
        const float from_right = e == 0 ? thin[32 + odd] : __shfl_down_sync(~0u, thin[32 + even], 4);
        out[c] =
            thin[16 + even + 2 * e] + (column[e] > 0 ? from_left : 0.f) + (column[e] < width - 1 ? from_right : 0.f);
      }
      const int step = first_step + line[e];
      const bool valid = mine[e] && unsigned(step) < unsigned(walk.span);
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        pairs[j] = pack<T>(out[2 * j], out[2 * j + 1]);
        const float2 rounded = unpack<T>(pairs[j]);
        out[2 * j] = rounded.x, out[2 * j + 1] = rounded.y;
      }
      T* target = static_cast<T*>(p.out) +
                  int64_t((walk.origin + step * walk.direction) * width + column[e]) * p.out_pitch + lane % 4 * 8;
      if (valid) *reinterpret_cast<uint4*>(target) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      if (!NARROWS && p.partials) moments.add(out, valid);
    }
  }
  if (!NARROWS && p.partials)
    moments.store<4, 32>(p.partials, p.counts, blockIdx.x * kWarps + warp, lane % 4 * 8, 1, 32);
}

template <class T, bool NARROWS>
__global__ __launch_bounds__(kThreads, 1) void dense_layer(const __grid_constant__ Maps maps, const Arguments p) {
  using L = Layout<NARROWS>;
  const uint32_t base = shared_base();
  const typename L::Input input{base, base + L::kBarriers};
  const Walk walk(p, base + L::kLines);
  const int warp = warp_index();
  if (threadIdx.x == 0) input.init(), barrier_init(base + L::kLoaded, 1), publish_shared();
  if (threadIdx.x < 16) shared<uint4>(walk.address(kZeroPixel) + 16 * threadIdx.x) = {};
  __syncthreads();
  // The previous layer wrote only the last channels, so the others can be multiplied while it runs.
  if (!p.settled) await_inputs();

  if (warp >= 2 * kWarps) {
    give_registers<32>();
    if (threadIdx.x == kTeams) load<NARROWS>(p, maps, walk, input);
  } else if (warp >= kWarps) {
    if constexpr (NARROWS)
      take_registers<112>();
    else
      give_registers<80>();
    fill<T, NARROWS>(p, walk, input, warp - kWarps);
  } else {
    take_registers<NARROWS ? 112 : 144>();
    grow<T, NARROWS>(p, walk, warp);
  }
}

template <class T>
struct Launcher {
  template <bool NARROWS>
  static void start(const Arguments& p, cudaStream_t stream) {
    const auto x =
        tile_map(p.x, {{p.channels, 1, 64}, {p.width, p.x_pitch, p.strip}, {p.lines, p.width * p.x_pitch, p.rows}});
    const auto growing = tile_map(p.growing, {{1152, 1, 64}, {2, 1152, 2}, {4, 8 * 1152, 4}, {4, 2 * 1152, 4}});
    launch<dense_layer<T, NARROWS>>(
        p.strips * ((p.lines + p.span - 1) / p.span), kThreads, Layout<NARROWS>::kBytes, stream,
        Maps{x, affine_map(p.before, p.channels), matrix_map(p.narrowing, 128, p.channels, p.channels, 128), growing},
        p);
  }
  static void run(const Arguments& p, cudaStream_t stream) { (p.narrowing ? start<true> : start<false>)(p, stream); }
};

}  // namespace

const NativeKernel kDenseLayer = native_kernel<Arguments, Launcher>();

}  // namespace bbkernels
