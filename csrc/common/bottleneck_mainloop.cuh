// The consumers' loop of a dense layer's BN-ReLU-1x1, which bottleneck.cu and dense_layer.cu share.
#pragma once

#include "pipeline.cuh"
#include "prologues.cuh"

namespace bbkernels {

constexpr int kBottleneckChannels = 128;
constexpr int kBottleneckWeightBytes = kBottleneckChannels * kRowBytes;  // of one slab of inputs

// Sums a [PIXELS, 128] product over `slabs` stages, 16 pixels to a warp. A stage holds one slab of input channels:
//
//   | x [PIXELS, 64] | weight [128, 64] | affine [2, 64] |
template <class T, int PIXELS, class InputPipeline>
DEVICE void bottleneck_mainloop(float (&accumulator)[64], InputPipeline& input, int slabs, int warp) {
  static_assert(PIXELS * kRowBytes % kSwizzleAlignment == 0, "the weight's tile is swizzled");
  zero_accumulator(accumulator);
  for (int slab = 0; slab < slabs; ++slab) {
    uint32_t a[4][4];
    input.wait_full();
    const uint32_t weight = input.buffer() + PIXELS * kRowBytes;
    const uint32_t affine = weight + kBottleneckWeightBytes;
    load_affine_relu<T>(a, input.buffer(), affine, warp);
    fence_operand(a);
    fence_operand(accumulator);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kSlabChannels / kWgmmaK; ++k) {
      wgmma<T>(accumulator, a[k], advance_descriptor(make_descriptor(weight), kWgmmaKBytes * k));
    }
    wgmma_commit_group();
    wgmma_wait_group<0>();
    fence_operand(accumulator);
    input.release();
  }
}

}  // namespace bbkernels
