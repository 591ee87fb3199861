// The host's side of a Hopper kernel: tensor maps and the launch.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <atomic>
#include <cstring>

#include "driver.h"
#include "kernels.h"

namespace bbkernels {

// Adapts `Launcher<T>::run(arguments, stream)`, choosing T by the arguments' `bfloat16`.
template <class Arguments, template <class> class Launcher>
constexpr NativeKernel native_kernel() {
  return {sizeof(Arguments) / sizeof(int64_t), [](const int64_t* values, cudaStream_t stream) {
            Arguments arguments;
            std::memcpy(&arguments, values, sizeof arguments);
            (arguments.bfloat16 ? Launcher<__nv_bfloat16>::run : Launcher<__half>::run)(arguments, stream);
          }};
}

// Launches with programmatic dependent launch, so the kernel must call `await_inputs`.
template <auto Kernel, class... Values>
void launch(int64_t blocks, int threads, int shared, cudaStream_t stream, const Values&... values) {
  static std::atomic<uint64_t> prepared_devices{0};
  int device;
  check(cudaGetDevice(&device), "cudaGetDevice");
  if (device >= 64 || !(prepared_devices >> device & 1)) {
    check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared), "cudaFuncSetAttribute");
    prepared_devices |= uint64_t(1) << device % 64;
  }
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), size_t(shared), stream, &overlap, 1};
  check(cudaLaunchKernelEx(&config, Kernel, values...), "cudaLaunchKernelEx");
}

// One axis of a tensor, innermost first: its size, its stride in elements, and a tile's extent.
struct Axis {
  int64_t size, stride, box;
};

template <size_t RANK>
struct Axes {
  cuuint64_t sizes[RANK], strides[RANK], bytes = 0;
  cuuint32_t boxes[RANK], ones[RANK];

  Axes(const Axis (&axes)[RANK], int element) {
    for (size_t i = 0; i < RANK; ++i) {
      sizes[i] = axes[i].size, strides[i] = axes[i].stride * element, boxes[i] = axes[i].box, ones[i] = 1;
      bytes += (sizes[i] - 1) * strides[i];
    }
  }

  // Drivers up to 13.1 set a flag that is only safe for tensors of 128 KiB or more.
  CUtensorMap mended(CUtensorMap map) const {
    static const bool affected = [] {
      int version;
      check(cudaDriverGetVersion(&version), "cudaDriverGetVersion");
      return version <= 13010;
    }();
    if (affected && bytes + strides[0] < 128 * 1024) map.opaque[1] &= ~(uint64_t(1) << 21);
    return map;
  }
};

// Tiles of 16-bit values land swizzled by the length of their rows, 64 or 128 bytes; floats land plainly.
// Whatever lies outside the tensor reads as zero and is not written.
template <size_t RANK>
CUtensorMap tile_map(const void* data, const Axis (&list)[RANK], int element = 2) {
  CUtensorMap map{};
  if (!data) return map;
  const Axes<RANK> axes(list, element);
  const auto swizzle = element == 4        ? CU_TENSOR_MAP_SWIZZLE_NONE
                       : list[0].box == 64 ? CU_TENSOR_MAP_SWIZZLE_128B
                                           : CU_TENSOR_MAP_SWIZZLE_64B;
  DRIVER(cuTensorMapEncodeTiled, &map, element == 4 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
         RANK, const_cast<void*>(data), axes.sizes, axes.strides + 1, axes.boxes, axes.ones,
         CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return axes.mended(map);
}

// A [rows, columns] matrix of 16-bit values.
inline CUtensorMap matrix_map(const void* data, int64_t rows, int64_t columns, int64_t pitch, int box_rows,
                              int box_columns = 64) {
  return tile_map(data, {{columns, 1, box_columns}, {rows, pitch, box_rows}});
}

// The scales and shifts of 64 channels of an affine.
inline CUtensorMap affine_map(const float* affine, int64_t channels) {
  return tile_map(affine, {{channels, 1, 64}, {2, channels, 2}}, 4);
}

// What one tap of a padded 3x3 filter sees from `pixels` consecutive pixels of a 32-channel image.
inline CUtensorMap tap_map(const void* data, int64_t batch, int64_t height, int64_t width, int64_t pitch, int pixels) {
  const Axes<4> axes({{32, 1, 0}, {width, pitch, 0}, {height, width * pitch, 0}, {batch, height * width * pitch, 0}},
                     2);
  const int corner[] = {-1, -1};
  CUtensorMap map;
  DRIVER(cuTensorMapEncodeIm2col, &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(data), axes.sizes,
         axes.strides + 1, corner, corner, 32, pixels, axes.ones, CU_TENSOR_MAP_INTERLEAVE_NONE,
         CU_TENSOR_MAP_SWIZZLE_64B, CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return axes.mended(map);
}

}  // namespace bbkernels
