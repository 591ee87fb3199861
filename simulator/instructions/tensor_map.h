// The layouts that TMA and `wgmma` share.
#pragma once

#include "../machine/base.h"

namespace simulator {

// What the simulator's cuTensorMapEncode* write into a CUtensorMap. Axis 0 is the innermost.
struct TensorMap {
  u64 data;
  u64 driver_flags;  // unused, but csrc/common/tensor_maps.h clears a bit here
  u64 strides[5];    // in bytes
  u32 sizes[5];
  u16 box[5];  // in im2col mode only two: channels and pixels
  int8_t lower_corner[3], upper_corner[3];
  u8 rank;
  u8 element_bytes;
  u8 swizzle_bytes;  // 0 for none
  bool im2col;
};
static_assert(sizeof(TensorMap) <= 128);

// A swizzle exchanges the 16-byte chunks within each `span` bytes, by the number of their 128-byte row.
inline u32 swizzled(u32 address, u32 span) {
  if (span == 0) return address;
  const u32 row = address / 128;
  const u32 last_chunk = span / 16 - 1;
  return address ^ (row & last_chunk) * 16;
}

}  // namespace simulator
