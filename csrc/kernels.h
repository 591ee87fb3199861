// The extension's own kernels, as a plan sees them.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

namespace bbkernels {

// A kernel's arguments are a struct of 64-bit fields. bbkernels/kernels/hopper_kernels.py fills them in order.
struct NativeKernel {
  size_t arguments;
  void (*launch)(const int64_t* arguments, cudaStream_t stream);
};

extern const NativeKernel kDenseLayer, kBottleneck, kDenseBackward, kStem, kHaloConv;

}  // namespace bbkernels
