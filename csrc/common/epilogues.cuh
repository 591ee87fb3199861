// What a thread does to its channels' results: BN, the backward pass of BN-ReLU, and BN's statistics.
#pragma once

#include "tiles.cuh"

namespace bbkernels {

// One channel's BN, as scale * value + shift. The default is the identity.
struct Affine {
  float scale = 1;
  float shift = 0;
  float mean = 0;

  // `table` has a row of `channels` values for each field, `pitch` apart, and may be null.
  DEVICE static Affine load(const float* table, int channel, int channels, int pitch) {
    if (!table || channel >= channels) return {};
    return {table[channel], table[pitch + channel], table[2 * pitch + channel]};
  }
  DEVICE static Affine load(const float* table, int channel, int channels) {
    return load(table, channel, channels, channels);
  }

  // Folds in a bias that is added first, and may be null.
  template <class T>
  DEVICE Affine after_bias(const T* bias, int channel) const {
    return {scale, bias ? fmaf(float(bias[channel]), scale, shift) : shift, mean};
  }

  DEVICE float operator()(float value) const { return fmaf(value, scale, shift); }
};

// A thread's share of a channel's two sums for BN's backward pass, where g is the gradient after ReLU's mask.
struct GradientSums {
  float plain = 0;     // of g
  float weighted = 0;  // of g * (x - mean)

  // Takes the gradients of two pixels back through BN-ReLU of `x`, and adds them to the sums.
  // Returns `addend` plus scale * g.
  DEVICE float2 backpropagate(float2 g, float2 x, const Affine& affine, bool relu, float2 addend) {
    if (relu && affine(x.x) <= 0) g.x = 0;
    if (relu && affine(x.y) <= 0) g.y = 0;
    plain += g.x + g.y;
    weighted = fmaf(g.x, x.x - affine.mean, fmaf(g.y, x.y - affine.mean, weighted));
    return {fmaf(g.x, affine.scale, addend.x), fmaf(g.y, affine.scale, addend.y)};
  }

  // The same on packed pairs.
  template <class T>
  DEVICE uint32_t backpropagate(float2 g, uint32_t x_pair, const Affine& affine, bool relu, uint32_t addend_pair) {
    const float2 x = unpack<T>(x_pair);
    const float2 addend = unpack<T>(addend_pair);
    const float2 result = backpropagate(g, x, affine, relu, addend);
    return pack<T>(result.x, result.y);
  }

  // Adds up the four neighbouring lanes that share a channel, into `sums`, which is [rows, channels, 2].
  DEVICE void store(float* sums, int row, int channel, int channels) {
#pragma unroll
    for (int mask = 1; mask < 4; mask *= 2) {
      plain += __shfl_xor_sync(kAllLanes, plain, mask);
      weighted += __shfl_xor_sync(kAllLanes, weighted, mask);
    }
    if (threadIdx.x % 4 == 0 && channel < channels) {
      reinterpret_cast<float2*>(sums)[int64_t(row) * channels + channel] = {plain, weighted};
    }
  }
};

// The sum over LANES lanes that lie STRIDE apart, in each of them. Both are powers of two.
template <int LANES, int STRIDE>
DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int mask = STRIDE; mask < LANES * STRIDE; mask *= 2) value += __shfl_xor_sync(kAllLanes, value, mask);
  return value;
}

// A thread's share of the statistics of N channels. It sums about the first value that it saw, the pivot, so that a
// large mean does not cancel the variance.
template <int N>
struct Moments {
  float count = 0;
  float pivot[N] = {};
  float sum[N] = {};
  float squares[N] = {};

  // Adds one pixel, if it is `valid`.
  DEVICE void add(const float (&values)[N], bool valid) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (valid && count == 0) pivot[i] = values[i];
      const float deviation = valid ? values[i] - pivot[i] : 0.f;
      sum[i] += deviation;
      squares[i] = fmaf(deviation, deviation, squares[i]);
    }
    count += valid;
  }

  // Merges the LANES lanes, STRIDE apart, that share these channels, which lie `channel_step` apart. Fills their part
  // of `row` in `partials`, [rows, channels, 2] means and centred sums of squares, and in `counts`, [rows].
  template <int LANES, int STRIDE = 1>
  DEVICE void store(float* partials, float* counts, int row, int channel, int channel_step, int channels) {
    const float total_count = sum_over_lanes<LANES, STRIDE>(count);
    const bool is_first_lane = (threadIdx.x & (LANES - 1) * STRIDE) == 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float mean_deviation = sum[i] / fmaxf(count, 1);
      const float own_mean = pivot[i] + mean_deviation;
      float mean = sum_over_lanes<LANES, STRIDE>(own_mean * count);
      mean /= fmaxf(total_count, 1);
      const float own_squares = max_nan(squares[i] - mean_deviation * sum[i], 0.f);
      const float shift = own_mean - mean;
      const float centred_squares = sum_over_lanes<LANES, STRIDE>(own_squares + count * shift * shift);
      if (is_first_lane) {
        reinterpret_cast<float2*>(partials)[int64_t(row) * channels + channel + i * channel_step] = {mean,
                                                                                                     centred_squares};
      }
    }
    if (is_first_lane && channel == 0) counts[row] = total_count;
  }
};

}  // namespace bbkernels
