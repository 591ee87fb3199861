// `cvt`.
#include "decoders.h"

namespace simulator {
namespace {

Action between_integers(const Statement& s) {
  return with_integer(s.type(), [&]<class From>(From) {
    return with_integer(s.result_type(),
                        [&]<class To>(To) { return unary(s, [](u64 a) { return u64(To(From(a))); }); });
  });
}

Action integer_to_float(const Statement& s) {
  const bool f32 = s.result_type() == "f32", bf16 = s.result_type() == "bf16";
  return with_integer(s.type(), [&]<class From>(From) {
    return unary(s, [=](u64 a) { return f32 ? to_f32(From(a)) : to_half(bf16, From(a)); });
  });
}

using Rounding = float (*)(float);

// Null unless the statement rounds to a whole number.
Rounding whole_rounding(const Statement& s) {
  if (s.has("rzi")) return truncf;
  if (s.has("rmi")) return floorf;
  if (s.has("rpi")) return ceilf;
  if (s.has("rni")) return rintf;
  return nullptr;
}

// To nearest, with ties away from zero.
u64 round_to_tf32(u64 bits) {
  const u64 half_a_unit = (kBelowTf32 + 1) / 2;
  return (std::isfinite(from_f32(bits)) ? bits + half_a_unit : bits) & ~kBelowTf32;
}

// From a float, whose value `read` finds in the operand's bits.
template <class Read>
Action from_float(const Statement& s, Read read) {
  const string& to = s.result_type();
  const auto value = [read, relu = s.has("relu")](u64 bits) { return rectified(relu, read(bits)); };
  if (const Rounding round = whole_rounding(s)) {
    if (!is_float(to)) return unary(s, [=](u64 a) { return u64(i64(round(value(a)))); });
    return to == "f32" ? unary(s, [=](u64 a) { return to_f32(round(value(a))); }) : Action();
  }
  if (to == "f32") return unary(s, [=](u64 a) { return to_f32(value(a)); });
  if (to == "tf32" && s.has("rna")) return unary(s, [](u64 a) { return round_to_tf32(a); });
  if (to == "bf16") return unary(s, [=](u64 a) { return to_bf16(value(a)); });
  if (to == "f16") return unary(s, [=](u64 a) { return to_f16(value(a)); });
  // The first operand goes into the upper half.
  if (to == "bf16x2")
    return elementwise(s, [=](u64 a, u64 b, u64) { return to_bf16(value(a)) << 16 | to_bf16(value(b)); });
  if (to == "f16x2")
    return elementwise(s, [=](u64 a, u64 b, u64) { return to_f16(value(a)) << 16 | to_f16(value(b)); });
  return {};
}

}  // namespace

Action conversion(const Statement& s) {
  const string &to = s.result_type(), &from = s.type();
  const bool fp8 = to[0] == 'e' || from[0] == 'e';
  const bool saturates = s.has("sat") || s.has("satfinite");
  const bool directed = s.has("rz") || s.has("rm") || s.has("rp");
  if (fp8 || saturates || directed || to == "f64") return {};
  if (!is_float(from)) return is_float(to) ? integer_to_float(s) : between_integers(s);
  if (from == "f32") return from_float(s, [](u64 bits) { return from_f32(bits); });
  if (from == "bf16") return from_float(s, [](u64 bits) { return from_bf16(bits); });
  if (from == "f16") return from_float(s, [](u64 bits) { return from_f16(bits); });
  return {};
}

}  // namespace simulator
