// Floating-point values to and from the low bits of a register.
#pragma once

#include <cmath>

#include "../machine/base.h"

namespace simulator {

inline float from_f32(u64 bits) { return std::bit_cast<float>(u32(bits)); }
inline u64 to_f32(float value) { return std::bit_cast<u32>(value); }

inline float from_f16(u64 bits) { return float(std::bit_cast<_Float16>(u16(bits))); }
inline u64 to_f16(float value) { return std::bit_cast<u16>(_Float16(value)); }

inline float from_bf16(u64 bits) { return from_f32(bits << 16); }
// To nearest, with ties to even.
inline u64 to_bf16(float value) {
  const u64 bits = to_f32(value);
  return std::isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline float from_half(bool bf16, u64 bits) { return bf16 ? from_bf16(bits) : from_f16(bits); }
inline u64 to_half(bool bf16, float value) { return bf16 ? to_bf16(value) : to_f16(value); }

// The bits of a float32 that TF32 lacks.
constexpr u64 kBelowTf32 = 0x1FFF;

// The `.relu` modifier. It passes NaN on.
inline float rectified(bool relu, float value) { return relu && value < 0 ? 0 : value; }

}  // namespace simulator
