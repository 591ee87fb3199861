// Tensor maps, which the host encodes to tell TMA a tensor's shape and the box that one copy moves.
// Whatever part of a box lies outside the tensor is loaded as zero and is not stored.
#pragma once

#include <cstdint>

#include "../runtime/driver.h"
#include "hardware.h"

namespace bbkernels {

// One axis of a tensor, in elements. Lists of axes go innermost first.
struct Axis {
  int64_t size, stride, box;
};

// The axes as the driver takes them.
template <size_t RANK>
struct DriverAxes {
  cuuint64_t sizes[RANK];
  cuuint64_t byte_strides[RANK];
  cuuint32_t box[RANK];
  cuuint32_t element_strides[RANK];
  cuuint64_t tensor_bytes;  // from the first element to the end of the last

  DriverAxes(const Axis (&axes)[RANK], int element_bytes) : tensor_bytes(element_bytes) {
    for (size_t i = 0; i < RANK; ++i) {
      sizes[i] = axes[i].size;
      byte_strides[i] = axes[i].stride * element_bytes;
      box[i] = axes[i].box;
      element_strides[i] = 1;
      tensor_bytes += (sizes[i] - 1) * byte_strides[i];
    }
  }
  // The innermost axis is contiguous, and the driver does not take its stride.
  const cuuint64_t* outer_byte_strides() const { return byte_strides + 1; }
};

// Drivers up to CUDA 13.1 set a flag that is only safe for tensors of 128 KiB or more.
inline void clear_flag_if_unsafe(CUtensorMap& map, uint64_t tensor_bytes) {
  constexpr int kLastAffectedDriver = 13010;
  constexpr uint64_t kSmallestSafeBytes = 128 * 1024;
  constexpr uint64_t kFlag = uint64_t(1) << 21;
  static const bool affected = [] {
    int version;
    check(cudaDriverGetVersion(&version), "cudaDriverGetVersion");
    return version <= kLastAffectedDriver;
  }();
  if (affected && tensor_bytes < kSmallestSafeBytes) map.opaque[1] &= ~kFlag;
}

// A null `data` gives an empty map, for an operand that the kernel will not touch.
template <size_t RANK>
CUtensorMap encode_tiled(const void* data, const DriverAxes<RANK>& axes, CUtensorMapDataType type,
                         CUtensorMapSwizzle swizzle) {
  CUtensorMap map{};
  if (!data) return map;
  DRIVER(cuTensorMapEncodeTiled, &map, type, RANK, const_cast<void*>(data), axes.sizes, axes.outer_byte_strides(),
         axes.box, axes.element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_NONE,
         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  clear_flag_if_unsafe(map, axes.tensor_bytes);
  return map;
}

// A tensor of 16-bit values. A box is swizzled by the length of its rows, which is 128 or 64 bytes.
template <size_t RANK>
CUtensorMap tiled_map(const void* data, const Axis (&axes)[RANK]) {
  const auto swizzle = axes[0].box == kSlabChannels ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  return encode_tiled(data, DriverAxes<RANK>(axes, kElementBytes), CU_TENSOR_MAP_DATA_TYPE_UINT16, swizzle);
}

// A [rows, columns] matrix of 16-bit values, with `pitch` elements from one row to the next.
inline CUtensorMap matrix_map(const void* data, int64_t rows, int64_t columns, int64_t pitch, int box_rows,
                              int box_columns = kSlabChannels) {
  return tiled_map(data, {{columns, 1, box_columns}, {rows, pitch, box_rows}});
}

// The scales and shifts of an affine, [2, channels] in float32. A box is one slab of both, not swizzled.
inline CUtensorMap affine_map(const float* affine, int64_t channels) {
  const DriverAxes<2> axes({{channels, 1, kSlabChannels}, {2, channels, 2}}, sizeof(float));
  return encode_tiled(affine, axes, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, CU_TENSOR_MAP_SWIZZLE_NONE);
}

// An image of 32 channels. A box is what one tap of a padded 3x3 filter sees from `box_pixels` consecutive pixels.
inline CUtensorMap im2col_map(const void* data, int64_t batch, int64_t height, int64_t width, int64_t pitch,
                              int box_pixels) {
  constexpr int kRank = 4;
  constexpr int kChannels = 32;
  const DriverAxes<kRank> axes(
      {{kChannels, 1, 0}, {width, pitch, 0}, {height, width * pitch, 0}, {batch, height * width * pitch, 0}},
      kElementBytes);
  // The filter's first tap ranges over the image moved up and left by the padding, so both corners move alike.
  const int corner[] = {-1, -1};
  CUtensorMap map;
  DRIVER(cuTensorMapEncodeIm2col, &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, const_cast<void*>(data), axes.sizes,
         axes.outer_byte_strides(), corner, corner, kChannels, box_pixels, axes.element_strides,
         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_64B, CU_TENSOR_MAP_L2_PROMOTION_NONE,
         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  clear_flag_if_unsafe(map, axes.tensor_bytes);
  return map;
}

}  // namespace bbkernels
