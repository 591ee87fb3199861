// Adds what batch statistics contribute, slope * y + offset, to a tile of a 1x1's gradient in shared memory.
// The rounding depends only on the salt, the pixel and the channel, so both kernels see the same gradient.
#pragma once

#include "backward.cuh"

namespace bbkernels {

constexpr int kStageY = kTilePixels * kOutputsOf1x1 * kElementBytes;  // where y follows the 1x1's gradient

// Rounds to T's precision: adds 16 bits of `noise` below the last bit that T keeps, and truncates.
template <class T>
DEVICE float add_noise_and_truncate(float value, uint32_t noise) {
  float rounded;
  if constexpr (kIsBfloat16<T>) {
    constexpr uint32_t kKeptBits = 0xFFFF0000;
    rounded = __uint_as_float((__float_as_uint(value) + noise) & kKeptBits);
  } else {
    // float16 drops 13 bits, not 16. Scaling by the difference of the biases lines its subnormals up with float32's.
    constexpr uint32_t kKeptBits = 0xFFFFE000;
    const float scaled = value * 0x1p-112f;
    const uint32_t truncated = (__float_as_uint(scaled) + (noise >> 3)) & kKeptBits;
    rounded = __uint_as_float(truncated) * 0x1p112f;
  }
  const bool is_number = value == value;
  return is_number ? rounded : value;
}

// Rounds up or down with odds that keep the mean. The correction is often under half a unit in the last place.
template <class T>
DEVICE uint32_t pack_stochastically(float low, float high, uint32_t seed) {
  // A multiply, xorshift, multiply hash, with xxHash32's first two primes.
  uint32_t noise = seed * 0x9E3779B1;
  noise ^= noise >> 15;
  noise *= 0x85EBCA77;
  return pack<T>(add_noise_and_truncate<T>(low, noise & 0xFFFF), add_noise_and_truncate<T>(high, noise >> 16));
}

// A thread corrects one chunk, eight channels, of every 16th pixel of the 1x1's gradient.
constexpr int kChunksPerPixel = kOutputsOf1x1 * kElementBytes / kChunkBytes;
constexpr int kPixelsPerPass = kConsumerThreads / kChunksPerPixel;

// Corrects a stage's gradient in place. `terms[j]` is (slope, offset) of each of the thread's pair j of channels.
template <class T>
DEVICE void correct_gradient(uint32_t stage, const float4 (&terms)[4], int first_pixel, int pixels, uint32_t salt) {
  const int chunk = threadIdx.x % kChunksPerPixel;
#pragma unroll
  for (int pass = 0; pass < kTilePixels / kPixelsPerPass; ++pass) {
    const int row = threadIdx.x / kChunksPerPixel + kPixelsPerPass * pass;
    const uint32_t address = stage + chunk / 8 * kSlabBytes + swizzled(row, chunk % 8);
    const uint4 g_pairs = shared<uint4>(address);
    const uint4 y_pairs = shared<uint4>(address + kStageY);
    const auto correct = [&](uint32_t g_pair, uint32_t y_pair, int j) {
      const float2 g = unpack<T>(g_pair);
      const float2 y = unpack<T>(y_pair);
      const float low = g.x + fmaf(y.x, terms[j].x, terms[j].y);
      const float high = g.y + fmaf(y.y, terms[j].z, terms[j].w);
      const uint32_t seed = salt + uint32_t(first_pixel + row) * (kOutputsOf1x1 / 2) + chunk * 4 + j;
      return pack_stochastically<T>(low, high, seed);
    };
    if (first_pixel + row < pixels) {
      uint4 corrected;
      corrected.x = correct(g_pairs.x, y_pairs.x, 0);
      corrected.y = correct(g_pairs.y, y_pairs.y, 1);
      corrected.z = correct(g_pairs.z, y_pairs.z, 2);
      corrected.w = correct(g_pairs.w, y_pairs.w, 3);
      shared<uint4>(address) = corrected;
    }
  }
  fence_proxy_async();
  sync_consumers();
}

}  // namespace bbkernels
