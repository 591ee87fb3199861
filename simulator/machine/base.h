// Types and helpers that the whole simulator uses.
#pragma once

#include <bit>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace simulator {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;
using std::string;
using std::vector;

// A set of a warp's lanes, one bit for each.
using Mask = u32;
constexpr int kLanes = 32;
constexpr Mask kAllLanes = ~0u;

// Memory that a kernel must not read yet is filled with this byte, which is NaN in every float type.
constexpr u8 kPoison = 0xFF;

constexpr Mask first_lanes(int count) { return Mask((1ull << count) - 1); }

template <class Function>
void for_lanes(Mask mask, Function function) {
  for (; mask; mask &= mask - 1) function(std::countr_zero(mask));
}

// Stops the launch, which then fails with `fault` as its message.
inline void require(bool holds, const char* fault) {
  if (!holds) throw std::runtime_error(fault);
}

}  // namespace simulator
