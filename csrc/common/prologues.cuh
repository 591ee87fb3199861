// BN and ReLU on the way into a wgmma's A operand.
#pragma once

#include "tiles.cuh"

namespace bbkernels {

// relu(scale * value + shift) of block k of a tile whose columns are channels. `affine` is the shared address of
// CHANNELS scales followed by as many shifts, and `pair(r)` gives the fragment's pair r as floats.
template <class T, int CHANNELS, class Pair>
DEVICE void affine_relu_block(uint32_t (&out)[4], uint32_t affine, int k, Pair pair) {
  constexpr int kFloatBytes = sizeof(float);
  const uint32_t scales = affine + 16 * kFloatBytes * k;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // Pairs 2 * half and the next share their two channels.
    const uint32_t address = scales + half * (8 * kFloatBytes) + threadIdx.x % 4 * (2 * kFloatBytes);
    const float2 scale = shared<float2>(address);
    const float2 shift = shared<float2>(address + CHANNELS * kFloatBytes);
#pragma unroll
    for (int r = 2 * half; r < 2 * half + 2; ++r) {
      const float2 value = pair(r);
      out[r] = pack_relu<T>(fmaf(value.x, scale.x, shift.x), fmaf(value.y, scale.y, shift.y));
    }
  }
}

// Loads this warp's 16 rows of a [pixels, 64] tile, through the box of an `affine_map` at `affine` and ReLU.
template <class T>
DEVICE void load_affine_relu(uint32_t (&a)[4][4], uint32_t tile, uint32_t affine, int warp) {
  const int lane = threadIdx.x % kWarpThreads;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const int row = 16 * warp + lane % 16;
    const int chunk = 2 * k + lane / 16;
    ldmatrix(a[k], tile + swizzled(row, chunk));
  }
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    affine_relu_block<T, kSlabChannels>(a[k], affine, k, [&](int r) { return unpack<T>(a[k][r]); });
  }
}

}  // namespace bbkernels
