// The sizes and limits of sm_90 that the kernels are laid out around.
#pragma once

namespace bbkernels {

constexpr int kWarpThreads = 32;
constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;
constexpr unsigned kAllLanes = 0xFFFFFFFF;

constexpr int kRegistersPerSm = 64 * 1024;
constexpr int kSharedBytesPerSm = 228 * 1024;
constexpr int kReservedSharedBytes = 1024;  // that CUDA takes for each block
constexpr int kMaxSharedBytes = 227 * 1024;
constexpr int kMbarrierBytes = 8;

constexpr int kElementBytes = 2;  // float16 or bfloat16
constexpr int kChunkBytes = 16;   // a row of an 8x8 matrix: the unit of ldmatrix, cp.async and the swizzle
constexpr int kWgmmaK = 16;       // the depth of one wgmma
constexpr int kWgmmaKBytes = kWgmmaK * kElementBytes;

// A slab is 64 channels, which fill one row of a tile under the 128-byte swizzle.
constexpr int kSlabChannels = 64;
constexpr int kRowBytes = kSlabChannels * kElementBytes;
// The swizzle repeats every eight rows and is a function of the address, so a tile starts on such a boundary.
constexpr int kSwizzleAlignment = 8 * kRowBytes;

// A slab's float32 scales, then its shifts. In a pipeline stage they are padded to kSwizzleAlignment.
constexpr int kSlabAffineBytes = 2 * kSlabChannels * sizeof(float);

}  // namespace bbkernels
