// Where a tile's elements lie: in shared memory, in a wgmma descriptor, and in a thread's registers.
#pragma once

#include "hardware.h"
#include "ptx.cuh"

namespace bbkernels {

// ---- Threads

// Through a shuffle, so that the compiler knows it to be the same for the whole warp.
DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpThreads, 0); }
DEVICE unsigned warp_in_warpgroup() { return threadIdx.x % kWarpgroupThreads / kWarpThreads; }

// __syncthreads for one warpgroup, on a named barrier of its own.
DEVICE void sync_warpgroup(int warpgroup) { named_barrier_sync(1 + warpgroup, kWarpgroupThreads); }

// Whether 0 <= index < size, in one comparison.
DEVICE bool in_range(unsigned index, unsigned size) { return index < size; }

// ---- Shared memory, which is addressed by 32-bit offsets

extern __shared__ __align__(kSwizzleAlignment) char dynamic_shared[];
DEVICE uint32_t shared_base() { return __cvta_generic_to_shared(dynamic_shared); }

template <class Value>
DEVICE Value& shared(uint32_t address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

// The offset of a row's 16-byte `chunk` in a tile under the 128-byte swizzle.
DEVICE uint32_t swizzled(int row, int chunk) { return row * kRowBytes + ((chunk ^ (row & 7)) << 4); }

// ---- wgmma descriptors

// Describes an operand in shared memory whose rows have ROW_BYTES: 128 or 64, swizzled, or 16, not swizzled.
// `stride_offset` bytes lie between groups of eight rows, and `leading_offset` between a row and its continuation.
template <int ROW_BYTES = kRowBytes>
DEVICE uint64_t make_descriptor(uint32_t address, uint32_t stride_offset = 8 * ROW_BYTES,
                                uint32_t leading_offset = kChunkBytes) {
  static_assert(ROW_BYTES == 128 || ROW_BYTES == 64 || ROW_BYTES == 16);
  uint64_t swizzle_mode = 0;
  if (ROW_BYTES == 128) swizzle_mode = 1;
  if (ROW_BYTES == 64) swizzle_mode = 2;
  // Each field has 14 bits, and counts units of 16 bytes.
  uint64_t descriptor = (address & 0x3FFFF) >> 4;
  descriptor |= uint64_t(leading_offset >> 4) << 16;
  descriptor |= uint64_t(stride_offset >> 4) << 32;
  descriptor |= swizzle_mode << 62;
  return descriptor;
}

DEVICE uint64_t advance_descriptor(uint64_t descriptor, uint32_t bytes) { return descriptor + (bytes >> 4); }

// ---- Fragments
//
// A warp holds 16 rows of a wgmma's accumulator or A operand, as blocks of 16x16. A thread's fragment of a block is
// four pairs, r = 0 to 3, of neighbouring columns. In each 8x8 quarter its pair starts at row lane / 4, column
// 2 * (lane % 4):
//
//                columns 0-7   columns 8-15
//   rows 0-7        r = 0         r = 2
//   rows 8-15       r = 1         r = 3
//
// An A operand packs each pair into one register. An accumulator has two floats for it, so that
// accumulator[4 * j + 2 * e + c] is row lane / 4 + 8 * e, column 8 * j + 2 * (lane % 4) + c.

// Pair r of block k.
template <int N>
DEVICE float2 accumulator_pair(const float (&accumulator)[N], int k, int r) {
  return {accumulator[8 * k + 2 * r], accumulator[8 * k + 2 * r + 1]};
}

template <int N>
DEVICE void zero_accumulator(float (&accumulator)[N]) {
#pragma unroll
  for (float& value : accumulator) value = 0;
  fence_operand(accumulator);
}

// This lane's address for a transposed ldmatrix or stmatrix of block k, 16 pixels by this warp's 16 channels, of a
// [pixels, 64] tile. The fragment's rows are then channels: pair r is two pixels of the thread's channel r % 2.
DEVICE uint32_t transposed_block_address(uint32_t tile, int k) {
  const int lane = threadIdx.x % kWarpThreads;
  const int pixel = 16 * k + lane / 16 * 8 + lane % 8;
  const int chunk = warp_in_warpgroup() * 2 + lane / 8 % 2;
  return tile + swizzled(pixel, chunk);
}

}  // namespace bbkernels
