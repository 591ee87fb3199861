// Instructions that move bits within and between registers and lanes.
#include "../machine/counters.h"
#include "decoders.h"

namespace simulator {
namespace {

enum class ShuffleMode { kUp, kDown, kButterfly, kIndex };

// The lane that `lane` reads in a shuffle, or -1 if that lies outside its segment of the warp.
// `limits` holds the segment's mask in bits 8 to 12, and the last lane in bits 0 to 4.
int source_lane(ShuffleMode mode, int lane, int argument, int limits) {
  const int segment_mask = limits >> 8 & 31;
  const int segment = lane & segment_mask;
  const int bound = segment | (limits & 31 & ~segment_mask);
  if (mode == ShuffleMode::kUp) return lane - argument >= bound ? lane - argument : -1;
  int source = segment | (argument & ~segment_mask);
  if (mode == ShuffleMode::kDown) source = lane + argument;
  if (mode == ShuffleMode::kButterfly) source = lane ^ argument;
  return source <= bound ? source : -1;
}

}  // namespace

// A `mov` can also pack a {list} into one register, or unpack one into a list. The first is the lowest.
Action move(const Statement& s) {
  const vector<int> to = s.operands[0].registers, from = s.operands[1].registers;
  if (to.size() == from.size()) return unary(s, [](u64 a) { return a; });
  const int part_bits = width(s.type()) / std::max(to.size(), from.size());
  if (from.size() == 1) {
    return each_lane([=](Warp& warp, int lane) {
      const u64 whole = warp[from[0]][lane];
      for (size_t i = 0; i < to.size(); ++i) warp[to[i]][lane] = whole >> i * part_bits;
    });
  }
  const u64 part_mask = (1ull << part_bits) - 1;
  if (from.size() == 2) {  // by far the commonest, so it is worth running on all lanes at once
    const Statement pair{s.words, {{to}, {{from[0]}}, {{from[1]}}}, s.literals};
    return elementwise(pair, [=](u64 low, u64 high, u64) { return (low & part_mask) | high << part_bits; });
  }
  return each_lane([=](Warp& warp, int lane) {
    u64 whole = 0;
    for (size_t i = 0; i < from.size(); ++i) whole |= (warp[from[i]][lane] & part_mask) << i * part_bits;
    warp[to[0]][lane] = whole;
  });
}

Action select_by_predicate(const Statement& s) {
  return elementwise(s, [](u64 a, u64 b, u64 predicate) { return predicate & 1 ? a : b; });
}

Action shuffle(const Statement& s) {
  ShuffleMode mode = ShuffleMode::kIndex;
  if (s.has("up")) mode = ShuffleMode::kUp;
  if (s.has("down")) mode = ShuffleMode::kDown;
  if (s.has("bfly")) mode = ShuffleMode::kButterfly;
  const vector<int> results = s.operands[0].registers;  // the value, and perhaps whether its lane was valid
  const int value = s.register_of(1), argument = s.register_of(2), limits = s.register_of(3);
  return [=](Warp& warp, Mask mask) {
    const Register before = warp.registers[value];
    for_lanes(mask, [&](int lane) {
      const int source = source_lane(mode, lane, warp[argument][lane] & 31, warp[limits][lane]);
      warp[results[0]][lane] = before.lanes[source < 0 ? lane : source];
      if (results.size() > 1) warp[results[1]][lane] = source >= 0;
    });
    counters.shared_bytes += kRowBytes;  // shuffles use shared memory's data path
    return true;
  };
}

// `prmt`: each nibble of the selector picks one of eight bytes, or with its top bit that byte's sign.
Action permute_bytes(const Statement& s) {
  if (s.words.size() > 2) return {};
  return elementwise(s, [](u64 a, u64 b, u64 selector) {
    const u64 bytes = u32(a) | b << 32;
    u64 result = 0;
    for (int i = 0; i < 4; ++i) {
      const int nibble = selector >> 4 * i;
      const int8_t byte = bytes >> 8 * (nibble & 7);
      result |= u64(u8(nibble & 8 ? byte >> 7 : byte)) << 8 * i;
    }
    return result;
  });
}

// `shf`.
Action funnel_shift(const Statement& s) {
  return elementwise(s, [left = s.has("l"), wraps = s.has("wrap")](u64 low, u64 high, u64 amount) {
    const u64 both = u32(low) | high << 32;
    const u32 count = wraps ? amount & 31 : std::min(u32(amount), 32u);
    return left ? both << count >> 32 : both >> count;
  });
}

// `bfi`.
Action insert_bits(const Statement& s) {
  const int result = s.register_of(0), field = s.register_of(1), base = s.register_of(2);
  const int start = s.register_of(3), length = s.register_of(4);
  return each_lane([=](Warp& warp, int lane) {
    const u8 shift = warp[start][lane];
    const u64 mask = ((1ull << u8(warp[length][lane])) - 1) << shift;
    warp[result][lane] = (warp[base][lane] & ~mask) | (warp[field][lane] << shift & mask);
  });
}

}  // namespace simulator
