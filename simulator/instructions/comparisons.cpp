// `setp`.
#include "decoders.h"

namespace simulator {
namespace {

// Calls `make` with the comparison that PTX names `test`. Those that end in "u" also hold for NaN.
template <class Make>
Action with_test(const string& test, Make make) {
#define WHEN(CONDITION, RESULT) \
  if (CONDITION) return make([](auto a, auto b) -> u64 { return RESULT; })
  WHEN(test == "eq", a == b);
  WHEN(test == "ne", a < b || a > b);
  WHEN(test == "lt" || test == "lo", a < b);
  WHEN(test == "le" || test == "ls", a <= b);
  WHEN(test == "gt" || test == "hi", a > b);
  WHEN(test == "ge" || test == "hs", a >= b);
  WHEN(test == "equ", !(a < b || a > b));
  WHEN(test == "neu", a != b);
  WHEN(test == "ltu", !(a >= b));
  WHEN(test == "leu", !(a > b));
  WHEN(test == "gtu", !(a <= b));
  WHEN(test == "geu", !(a < b));
  WHEN(test == "nan", a != a || b != b);
  WHEN(test == "num", a == a && b == b);
#undef WHEN
  return {};
}

// Compares the values that `read` finds in the operands' bits.
template <class Read>
Action compare(const Statement& s, Read read) {
  return with_test(
      s.words[1], [&](auto test) { return elementwise(s, [=](u64 a, u64 b, u64) { return test(read(a), read(b)); }); });
}

// Two 16-bit floats in each operand give two predicates.
Action compare_pairs(const Statement& s, bool bf16) {
  return with_test(s.words[1], [&](auto test) {
    return each_lane(
        [=, results = s.operands[0].registers, a = s.register_of(1), b = s.register_of(2)](Warp& warp, int lane) {
          for (int half : {0, 1}) {
            warp[results[half]][lane] =
                test(from_half(bf16, warp[a][lane] >> 16 * half), from_half(bf16, warp[b][lane] >> 16 * half));
          }
        });
  });
}

}  // namespace

Action comparison(const Statement& s) {
  const string& type = s.type();
  const bool combines_predicates = s.has("and") || s.has("or") || s.has("xor");
  const bool has_two_results = s.operands[0].registers.size() > 1;
  if (combines_predicates || has_two_results != type.ends_with("x2")) return {};
  if (!is_float(type))
    return with_integer(type, [&]<class T>(T) { return compare(s, [](u64 bits) { return T(bits); }); });
  if (type == "f32") return compare(s, [](u64 bits) { return from_f32(bits); });
  if (width(type) != 16) return {};
  const bool bf16 = type.starts_with("bf16");
  if (has_two_results) return compare_pairs(s, bf16);
  return compare(s, [bf16](u64 bits) { return from_half(bf16, bits); });
}

}  // namespace simulator
