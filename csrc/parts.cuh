// Pipelines, prologues and epilogues that the Hopper kernels share.
#pragma once

#include "ptx.cuh"

namespace bbkernels {

// One thread's place in a ring of STAGES buffers that the copy engine fills and eight warps drain.
template <int STAGES, int BYTES>
struct Ring {
  static constexpr int kBytes = STAGES * BYTES, kBarrierBytes = STAGES * 16;
  uint32_t buffers, barriers;
  int stage = 0, lap = 0;

  DEVICE uint32_t buffer() const { return buffers + stage * BYTES; }
  DEVICE uint32_t full() const { return barriers + stage * 16; }
  DEVICE void init() const {
    for (int i = 0; i < STAGES; ++i) barrier_init(barriers + i * 16, 1), barrier_init(barriers + i * 16 + 8, 8);
  }
  DEVICE void next() {
    if (++stage == STAGES) stage = 0, lap ^= 1;
  }
  DEVICE void await_empty() const { barrier_wait(full() + 8, lap ^ 1); }
  DEVICE void await_full() const { barrier_wait(full(), lap); }
  DEVICE void release() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier_arrive(full() + 8);
    next();
  }
};

// relu(scale * value + shift) of a 16x16 block whose columns are channels. `scales` is the address of
// the block's first scale, and the shifts lie SHIFTS bytes on.
template <class T, int SHIFTS, class Values>
DEVICE void activate_block(uint32_t (&out)[4], uint32_t scales, Values values) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t at = scales + half * 32 + threadIdx.x % 4 * 8;
    const float2 scale = shared<float2>(at), shift = shared<float2>(at + SHIFTS);
#pragma unroll
    for (int r = 2 * half; r < 2 * half + 2; ++r) {
      const float2 value = values(r);
      out[r] = pack<T, true>(fmaf(value.x, scale.x, shift.x), fmaf(value.y, scale.y, shift.y));
    }
  }
}

// This warp's 16 rows of a [pixels, 64] tile, after the affine that `affine_map` put at `affine` and ReLU.
template <class T>
DEVICE void load_activated(uint32_t (&a)[4][4], uint32_t tile, uint32_t affine, int warp) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int k = 0; k < 4; ++k) load_matrices(a[k], tile + swizzled(16 * warp + lane % 16, 2 * k + lane / 16));
#pragma unroll
  for (int k = 0; k < 4; ++k) activate_block<T, 256>(a[k], affine + 64 * k, [&](int r) { return unpack<T>(a[k][r]); });
}

// A dense layer's 1x1 convolution. Each stage holds 64 channels: PIXELS rows, then 128 filters, then the affine.
template <class T, int PIXELS, class R>
DEVICE void narrow(float (&total)[64], R& ring, int chunks, int warp) {
  clear(total);
  for (int chunk = 0; chunk < chunks; ++chunk) {
    uint32_t a[4][4];
    ring.await_full();
    const uint32_t filters = ring.buffer() + PIXELS * 128;
    load_activated<T>(a, ring.buffer(), filters + 128 * 128, warp);
    pin(a), pin(total), begin_products();
#pragma unroll
    for (int k = 0; k < 4; ++k) multiply<T>(total, a[k], advance(matrix(filters), 32 * k));
    commit_products(), await_products<0>(), pin(total);
    ring.release();
  }
}

// This lane's row for transposed access to block k, 16 pixels by this warp's 16 channels, of a [pixels, 64] tile.
// Register r of the block then holds two pixels of the thread's channel r % 2, as an accumulator does.
DEVICE uint32_t transposed_block(uint32_t tile, int k) {
  const int lane = threadIdx.x % 32;
  return tile + swizzled(16 * k + lane / 16 * 8 + lane % 8, threadIdx.x % 128 / 32 * 2 + lane / 8 % 2);
}

// A channel's row of an affine, or the identity where there is none.
struct Affine {
  float scale = 1, shift = 0, mean = 0;

  DEVICE static Affine load(const float* table, int channel, int channels) {
    if (!table || channel >= channels) return {};
    return {table[channel], table[channels + channel], table[2 * channels + channel]};
  }
  template <class T>
  DEVICE Affine after_bias(const T* bias, int channel) const {
    return {scale, bias ? fmaf(float(bias[channel]), scale, shift) : shift, mean};
  }
  DEVICE float operator()(float value) const { return fmaf(value, scale, shift); }
};

// A thread's share of a channel's sums of g and g * (x - mean).
struct Sums {
  float plain = 0, weighted = 0;

  // Takes two gradients through the activation of `x`, and adds them, scaled, to `so_far`.
  template <class T>
  DEVICE uint32_t send_back(float2 g, uint32_t pair, const Affine& affine, bool relu, uint32_t so_far) {
    const float2 x = unpack<T>(pair), before = unpack<T>(so_far);
    if (relu && affine(x.x) <= 0) g.x = 0;
    if (relu && affine(x.y) <= 0) g.y = 0;
    plain += g.x + g.y;
    weighted = fmaf(g.x, x.x - affine.mean, fmaf(g.y, x.y - affine.mean, weighted));
    return pack<T>(fmaf(g.x, affine.scale, before.x), fmaf(g.y, affine.scale, before.y));
  }
  // Four neighbouring lanes share a channel.
  DEVICE void store(float* sums, int row, int channel, int channels) {
#pragma unroll
    for (int mask = 1; mask < 4; mask *= 2)
      plain += __shfl_xor_sync(~0u, plain, mask), weighted += __shfl_xor_sync(~0u, weighted, mask);
    if (threadIdx.x % 4 == 0 && channel < channels)
      reinterpret_cast<float2*>(sums)[int64_t(row) * channels + channel] = {plain, weighted};
  }
};

// A thread's share of the statistics of N channels, summed about the first value that it saw.
template <int N>
struct Moments {
  float count = 0, pivot[N] = {}, sum[N] = {}, squares[N] = {};

  DEVICE void add(const float (&values)[N], bool valid) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (valid && count == 0) pivot[i] = values[i];
      const float apart = valid ? values[i] - pivot[i] : 0.f;
      sum[i] += apart, squares[i] = fmaf(apart, apart, squares[i]);
    }
    count += valid;
  }
  // Merges the lanes that differ in bits FIRST to LAST (exclusive), and fills their part of a row of the
  // [rows, channels, 2] means and centred sums of squares. The N channels lie `step` apart.
  template <int FIRST, int LAST>
  DEVICE void store(float* partials, float* counts, int row, int channel, int step, int channels) {
    float total = count;
#pragma unroll
    for (int mask = FIRST; mask < LAST; mask *= 2) total += __shfl_xor_sync(~0u, total, mask);
    const bool writes = (threadIdx.x & (LAST - FIRST)) == 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float offset = sum[i] / fmaxf(count, 1), own = pivot[i] + offset;
      float mean = own * count;
#pragma unroll
      for (int mask = FIRST; mask < LAST; mask *= 2) mean += __shfl_xor_sync(~0u, mean, mask);
      mean /= fmaxf(total, 1);
      float spread = maximum(squares[i] - offset * sum[i], 0.f) + count * (own - mean) * (own - mean);
#pragma unroll
      for (int mask = FIRST; mask < LAST; mask *= 2) spread += __shfl_xor_sync(~0u, spread, mask);
      if (writes) reinterpret_cast<float2*>(partials)[int64_t(row) * channels + channel + i * step] = {mean, spread};
    }
    if (writes && channel == 0) counts[row] = total;
  }
};

}  // namespace bbkernels
