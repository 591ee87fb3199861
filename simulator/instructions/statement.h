// One PTX statement, as the decoders see it, and helpers with which they build its action.
#pragma once

#include <algorithm>

#include "../machine/kernel.h"
#include "numbers.h"

namespace simulator {

// A register, a {list}, a d|p pair, an [address+offset], or a [tensor map, {coordinates}].
struct Operand {
  vector<int> registers;
  i64 offset = 0;

  u64 address(Warp& warp, int lane) const { return warp[registers[0]][lane] + offset; }
};

struct Statement {
  vector<string> words;  // of the opcode: "ld", "global", "v4", "b32"
  vector<Operand> operands;
  const std::map<int, u64>& literals;  // by register

  const string& operation() const { return words[0]; }
  bool has(const string& word) const { return std::ranges::find(words, word) != words.end(); }
  // The last word. `cvt` and mixed-precision arithmetic name the result's type before it.
  const string& type() const { return words.back(); }
  const string& result_type() const { return words[words.size() - 2]; }
  // An operand that is not there gives register 0.
  int register_of(size_t operand) const { return operand < operands.size() ? operands[operand].registers[0] : 0; }
  u64 literal(size_t operand) const { return literals.at(register_of(operand)); }
};

inline bool has_width(const string& type) { return type == "pred" || type.find_first_of("0123456789") != string::npos; }
inline bool is_float(const string& type) { return type.find('f') != string::npos; }
// In bits: 16 for "bf16".
inline int width(const string& type) {
  return type == "pred" ? 1 : std::stoi(type.substr(type.find_first_of("0123456789")));
}

// Calls `make` with a zero of the C++ integer type that has the PTX type's size and sign.
template <class Make>
Action with_integer(const string& type, Make make) {
  const bool is_signed = type[0] == 's';
  switch (width(type)) {
    case 8:
      return is_signed ? make(int8_t()) : make(u8());
    case 16:
      return is_signed ? make(int16_t()) : make(u16());
    case 64:
      return is_signed ? make(i64()) : make(u64());
    default:
      return is_signed ? make(int32_t()) : make(u32());
  }
}

inline bool do_nothing(Warp&, Mask) { return true; }

// Calls `function(warp, lane)` in each lane.
template <class Function>
Action each_lane(Function function) {
  return [function](Warp& warp, Mask mask) {
    for_lanes(mask, [&](int lane) { function(warp, lane); });
    return true;
  };
}

// For `op d, a, b, c`: d = function(a, b, c) in each lane, on the registers' bits.
template <class Function>
Action elementwise(const Statement& s, Function function) {
  const int numbers[] = {s.register_of(0), s.register_of(1), s.register_of(2), s.register_of(3)};
  return [=](Warp& warp, Mask mask) {
    u64* d = warp[numbers[0]];
    const u64 *a = warp[numbers[1]], *b = warp[numbers[2]], *c = warp[numbers[3]];
    if (mask == kAllLanes) {
#pragma GCC ivdep  // lanes are independent, even where d is one of the operands
      for (int lane = 0; lane < kLanes; ++lane) d[lane] = function(a[lane], b[lane], c[lane]);
    } else {
      for_lanes(mask, [&](int lane) { d[lane] = function(a[lane], b[lane], c[lane]); });
    }
    return true;
  };
}

// For `op d, a`.
template <class Function>
Action unary(const Statement& s, Function function) {
  return elementwise(s, [function](u64 a, u64, u64) { return function(a); });
}

}  // namespace simulator
