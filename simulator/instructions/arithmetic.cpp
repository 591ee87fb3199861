// Arithmetic on floats and integers. Approximate instructions give the exact result.
#include "decoders.h"

namespace simulator {
namespace {

// Applies `function`, which takes three floats, in the statement's type.
template <class Function>
Action in_float_type(const Statement& s, Function function) {
  const string& type = s.type();
  const auto on_f32 = [function](u64 a, u64 b, u64 c) {
    return to_f32(function(from_f32(a), from_f32(b), from_f32(c)));
  };
  if (type == "f32") return elementwise(s, on_f32);
  if (type == "f32x2") {
    return elementwise(
        s, [on_f32](u64 a, u64 b, u64 c) { return on_f32(a, b, c) | on_f32(a >> 32, b >> 32, c >> 32) << 32; });
  }
  if (width(type) != 16) return {};

  const bool bf16 = type.starts_with("bf16");
  if (s.result_type() == "f32") {  // mixed precision, in which the last operand is a float32 too
    const bool has_three_operands = s.operation() == "fma";
    return elementwise(s, [=](u64 a, u64 b, u64 c) {
      return on_f32(to_f32(from_half(bf16, a)), has_three_operands ? to_f32(from_half(bf16, b)) : b, c);
    });
  }
  const auto on_half = [=, relu = s.has("relu")](u64 a, u64 b, u64 c) {
    return to_half(bf16, rectified(relu, function(from_half(bf16, a), from_half(bf16, b), from_half(bf16, c))));
  };
  if (!type.ends_with("x2")) return elementwise(s, on_half);
  return elementwise(
      s, [on_half](u64 a, u64 b, u64 c) { return on_half(a, b, c) | on_half(a >> 16, b >> 16, c >> 16) << 16; });
}

// `bfe`: the field of `length` bits from bit `start`, extended by its sign if Wide has one.
template <class Wide>
u64 extract_bits(Wide value, u8 start, u8 length) {
  if (length == 0) return 0;
  const u64 from_start = value >> std::min<int>(start, 63);
  return Wide(from_start << (64 - length)) >> (64 - length);
}

template <class T>
Action in_integer_type(const Statement& s) {
  constexpr u32 kBits = 8 * sizeof(T);
  using Wide = std::conditional_t<std::is_signed_v<T>, i64, u64>;
  using Wide128 = std::conditional_t<std::is_signed_v<T>, __int128, __uint128_t>;
  using Product = std::conditional_t<kBits == 64, Wide128, Wide>;
  const string& op = s.operation();
// x, y and z are the operands' bits, which wrap around on overflow; a and b are the first two as T.
#define WHEN(CONDITION, RESULT)                            \
  if (CONDITION) {                                         \
    return elementwise(s, [](u64 x, u64 y, u64 z) -> u64 { \
      [[maybe_unused]] const T a = x, b = y;               \
      return RESULT;                                       \
    });                                                    \
  }
  WHEN(op == "add", x + y);
  WHEN(op == "sub", x - y);
  WHEN(op == "neg", -x);
  WHEN(op == "mul" && s.has("lo"), x * y);
  WHEN(op == "mad" && s.has("lo"), x * y + z);
  WHEN(op == "mul" && s.has("hi"), Product(a) * b >> kBits);
  WHEN(op == "mad" && s.has("hi"), (Product(a) * b >> kBits) + z);
  WHEN(op == "mul" && s.has("wide"), Wide(a) * b);
  WHEN(op == "mad" && s.has("wide"), Wide(a) * b + z);
  WHEN(op == "div", b ? Wide(a) / b : -1);
  WHEN(op == "rem", b ? Wide(a) % b : -1);
  WHEN(op == "abs", a < 0 ? -x : x);
  WHEN(op == "min", std::min(a, b));
  WHEN(op == "max", std::max(a, b));
  WHEN(op == "and", x & y);
  WHEN(op == "or", x | y);
  WHEN(op == "xor", x ^ y);
  WHEN(op == "not", ~x);
  WHEN(op == "shl", u32(y) >= kBits ? 0 : x << u32(y));
  WHEN(op == "shr", u32(y) >= kBits ? Wide(a < 0 ? -1 : 0) : Wide(a) >> u32(y));
  WHEN(op == "popc", std::popcount(u64(a)));
  WHEN(op == "clz", std::countl_zero(u64(a)) - (64 - kBits));
  WHEN(op == "bfe", extract_bits<Wide>(a, y, z));
#undef WHEN
  return {};
}

}  // namespace

float max_or_nan(float a, float b) { return std::isnan(a) || a > b ? a : b; }

Action float_arithmetic(const Statement& s) {
  if (s.has("sat") || s.has("rz") || s.has("rm") || s.has("rp")) return {};
  const string& op = s.operation();
#define WHEN(CONDITION, RESULT) \
  if (CONDITION) return in_float_type(s, [](float a, float b, float c) -> float { return RESULT; })
  WHEN(op == "add", a + b);
  WHEN(op == "sub", a - b);
  WHEN(op == "mul", a * b);
  WHEN(op == "fma" || op == "mad", std::fma(a, b, c));
  WHEN(op == "div", a / b);
  WHEN(op == "neg", -a);
  WHEN(op == "abs", std::fabs(a));
  WHEN(op == "rcp", 1 / a);
  WHEN(op == "sqrt", std::sqrt(a));
  WHEN(op == "rsqrt", 1 / std::sqrt(a));
  WHEN(op == "ex2", std::exp2(a));
  WHEN(op == "lg2", std::log2(a));
  // With .NaN either operand's NaN is the result. Without it the other operand is.
  if (s.operands.size() == 4) {  // from sm_100 on max and min can take a third operand
    WHEN(op == "max" && s.has("NaN"), max_or_nan(max_or_nan(a, b), c));
    if (op == "max" || op == "min") return {};
  }
  WHEN(op == "max" && s.has("NaN"), max_or_nan(a, b));
  WHEN(op == "min" && s.has("NaN"), std::isnan(a) || a < b ? a : b);
  WHEN(op == "max", std::isnan(b) || a > b ? a : b);
  WHEN(op == "min", std::isnan(b) || a < b ? a : b);
#undef WHEN
  return {};
}

Action integer_arithmetic(const Statement& s) {
  if (s.has("sat") || s.has("cc") || s.has("relu")) return {};
  if (s.type().ends_with("16x2") && s.operation() == "add")
    return elementwise(s, [](u64 a, u64 b, u64) { return u16(a + b) | ((a >> 16) + (b >> 16)) << 16; });
  if (s.type().find('x') != string::npos) return {};
  return with_integer(s.type(), [&]<class T>(T) { return in_integer_type<T>(s); });
}

}  // namespace simulator
