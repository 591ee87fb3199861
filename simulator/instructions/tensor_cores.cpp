// `mma.sync` and `wgmma`, each as one warp's product of 16 rows. The four warps of a `wgmma` run apart.
// Sums round to nearest, and TF32 operands are truncated.
#include <array>
#include <cstdio>
#include <optional>

#include "../machine/counters.h"
#include "../machine/scheduler.h"
#include "decoders.h"
#include "tensor_map.h"

namespace simulator {
namespace {

constexpr int kRows = 16, kMostDepth = 16, kMostColumns = 256;

// The shape and type of one warp's share: [16, depth] times [depth, columns].
struct Form {
  enum Type { kF16, kBf16, kTf32 };
  Type type;
  int columns, depth;

  int elements_per_word() const { return type == kTf32 ? 1 : 2; }
  float element(u32 word, int index) const {
    return type == kTf32 ? from_f32(word & ~kBelowTf32) : from_half(type == kBf16, word >> 16 * index);
  }
};

std::optional<Form> form_of(const Statement& s) {
  int m = 0, n = 0, k = 0;
  for (const string& word : s.words) sscanf(word.c_str(), "m%dn%dk%d", &m, &n, &k);
  if (!s.has("f32") || s.has("sp") || m < kRows) return {};
  if (s.has("tf32")) return Form{Form::kTf32, n, k};
  if (s.has("bf16")) return Form{Form::kBf16, n, k};
  if (s.has("f16")) return Form{Form::kF16, n, k};
  return {};
}

// A `wgmma` operand in shared memory, made of core matrices: 8 rows of 16 bytes each.
// Its "lines" are A's rows or B's columns.
struct Descriptor {
  u32 start, leading_offset, stride_offset, swizzle_bytes;

  explicit Descriptor(u64 bits)
      : start((bits & 0x3FFF) * 16),
        leading_offset((bits >> 16 & 0x3FFF) * 16),
        stride_offset((bits >> 32 & 0x3FFF) * 16),
        swizzle_bytes(bits >> 62 ? 256 >> (bits >> 62) : 0) {
    require((bits >> 49 & 7) == 0, "not simulated: a descriptor's base offset");
  }

  // K-major: the 16 bytes that are one `half` of a line.
  u32 chunk_along_depth(int line, int half) const {
    const u32 in_group = swizzle_bytes ? line % 8 * swizzle_bytes + half * 16 : line % 8 * 16 + half * leading_offset;
    return swizzled(start + line / 8 * stride_offset + in_group, swizzle_bytes);
  }

  // MN-major, for 16-bit types: the 16 bytes that are the eight lines from `line` on, at one depth.
  u32 chunk_across_lines(int line, int depth) const {
    if (!swizzle_bytes) return start + line / 8 * stride_offset + depth % 8 * 16 + depth / 8 * leading_offset;
    const u32 byte = 2 * line;
    const u32 across = byte % swizzle_bytes + byte / swizzle_bytes * leading_offset;
    const u32 down = depth % 8 * swizzle_bytes + depth / 8 * stride_offset;
    return swizzled(start + across + down, swizzle_bytes);
  }
};

// An operand as floats, [depth][line].
template <int kLines>
struct Matrix {
  alignas(64) float values[kMostDepth][kLines];

  // Each register holds 8 lines by 4 words, with lane l at line l / 4 and word l % 4. Successive
  // registers go through the `line_groups` first, and then deeper.
  void from_registers(const Form& form, Warp& warp, const vector<int>& registers, int line_groups) {
    const int per_word = form.elements_per_word();
    for (size_t r = 0; r < registers.size(); ++r) {
      const int first_line = r % line_groups * 8, first_word = r / line_groups * 4;
      for (int lane = 0; lane < kLanes; ++lane) {
        for (int e = 0; e < per_word; ++e) {
          values[(first_word + lane % 4) * per_word + e][first_line + lane / 4] =
              form.element(warp[registers[r]][lane], e);
        }
      }
    }
  }

  void from_shared(const Form& form, Block& block, Descriptor descriptor, bool transposed, int first_line, int lines,
                   WgmmaReads& reads) {
    const auto read = [&](u32 address) {
      reads.chunks.push_back(address);
      return decode_chunk(form, block.shared(address, 16));
    };
    if (transposed) {
      for (int line = 0; line < lines; line += 8) {
        for (int depth = 0; depth < form.depth; ++depth)
          std::ranges::copy(read(descriptor.chunk_across_lines(first_line + line, depth)), &values[depth][line]);
      }
      return;
    }
    const int per_chunk = 4 * form.elements_per_word();
    for (int line = 0; line < lines; ++line) {
      for (int half : {0, 1}) {
        const auto chunk = read(descriptor.chunk_along_depth(first_line + line, half));
        for (int e = 0; e < per_chunk; ++e) values[half * per_chunk + e][line] = chunk[e];
      }
    }
  }

  // 16 bytes are eight values, or four in TF32.
  static std::array<float, 8> decode_chunk(const Form& form, const u8* bytes) {
    std::array<float, 8> chunk{};
    const auto* halves = reinterpret_cast<const u16*>(bytes);
    if (form.type == Form::kBf16) {
      for (int e = 0; e < 8; ++e) chunk[e] = from_bf16(halves[e]);
    } else if (form.type == Form::kF16) {
      for (int e = 0; e < 8; ++e) chunk[e] = from_f16(halves[e]);
    } else {
      for (int e = 0; e < 4; ++e) chunk[e] = form.element(reinterpret_cast<const u32*>(bytes)[e], 0);
    }
    return chunk;
  }
};

// d = sign * a * b, plus c if it is given. Four registers of the result hold 8 columns: in lane l,
// two neighbours in row l / 4 and then the same two 8 rows further down.
void multiply(const Form& form, Warp& warp, const Matrix<kRows>& a, const Matrix<kMostColumns>& b, float sign,
              const vector<int>* c, const vector<int>& d) {
  alignas(64) float sums[kMostColumns][kRows];
  for (int column = 0; column < form.columns; ++column) {
    float sum[kRows] = {};
    for (int depth = 0; depth < form.depth; ++depth) {
#pragma GCC unroll 1  // or the compiler unrolls it instead of using vector instructions
      for (int row = 0; row < kRows; ++row) sum[row] += a.values[depth][row] * b.values[depth][column];
    }
    std::ranges::copy(sum, sums[column]);
  }
  Register results[kMostColumns / 2];  // apart from d, which may share registers with c in another order
  for (size_t r = 0; r < d.size(); ++r) {
    const int first_column = r / 4 * 8 + r % 2, first_row = r / 2 % 2 * 8;
    for (int lane = 0; lane < kLanes; ++lane) {
      const float so_far = c ? from_f32(warp[(*c)[r]][lane]) : 0;
      results[r].lanes[lane] = to_f32(so_far + sign * sums[first_column + lane % 4 * 2][first_row + lane / 4]);
    }
  }
  for (size_t r = 0; r < d.size(); ++r) warp.registers[d[r]] = results[r];
  counters.flops += 2 * kRows * form.columns * form.depth;
}

u64 checksum(const Block& block, const vector<u32>& chunks) {
  u64 sum = 0;
  for (u32 chunk : chunks) {
    const auto* words = reinterpret_cast<const u64*>(block.memory.data() + chunk);
    sum = (sum * 31 + words[0]) * 31 + words[1];
  }
  return sum;
}

// Its operands are d, a, b, whether to add to d, the signs of a and b, and for 16-bit types whether each
// operand in shared memory is transposed.
Action start_wgmma(const Statement& s, const Form& form) {
  const vector<int> d = s.operands[0].registers, a_operand = s.operands[1].registers;
  const int b_descriptor = s.register_of(2), adds = s.register_of(3);
  const float sign = i64(s.literal(4)) * i64(s.literal(5));
  const bool a_is_shared = a_operand.size() == 1, can_transpose = form.type != Form::kTf32;
  const bool a_transposed = can_transpose && a_is_shared && s.literal(6);
  const bool b_transposed = can_transpose && s.literal(s.operands.size() - 1);
  return [=](Warp& warp, Mask) {
    constexpr int kLineBytes = 32, kWarps = 4;
    Matrix<kRows> a;
    Matrix<kMostColumns> b;
    WgmmaReads reads;
    reads.chunks.reserve(2 * (kRows + form.columns));
    if (a_is_shared) {
      const int first_row = warp.index % kWarps * kRows;
      a.from_shared(form, *warp.block, Descriptor(warp[a_operand[0]][0]), a_transposed, first_row, kRows, reads);
      counters.shared_bytes += kRows * kLineBytes;
    } else {
      a.from_registers(form, warp, a_operand, 2);
    }
    b.from_shared(form, *warp.block, Descriptor(warp[b_descriptor][0]), b_transposed, 0, form.columns, reads);
    counters.shared_bytes += form.columns * kLineBytes / kWarps;  // the hardware reads b once for all four
    multiply(form, warp, a, b, sign, warp[adds][0] & 1 ? &d : nullptr, d);
    reads.checksum = checksum(*warp.block, reads.chunks);
    warp.wgmmas.add(std::move(reads));
    return true;
  };
}

}  // namespace

Action mma(const Statement& s) {
  const auto form = form_of(s);
  if (!form) return {};
  return [form = *form, operands = s.operands](Warp& warp, Mask) {
    Matrix<kRows> a;
    Matrix<kMostColumns> b;
    a.from_registers(form, warp, operands[1].registers, 2);
    b.from_registers(form, warp, operands[2].registers, 1);
    multiply(form, warp, a, b, 1, &operands[3].registers, operands[0].registers);
    return true;
  };
}

Action wgmma(const Statement& s) {
  if (s.has("fence")) return do_nothing;
  if (s.has("commit_group")) {
    return [](Warp& warp, Mask) {
      warp.wgmmas.commit();
      return true;
    };
  }
  if (s.has("wait_group")) {
    return [left_pending = s.literal(0)](Warp& warp, Mask) {
      if (wgmma_is_late(warp)) return false;
      warp.wgmmas.wait(left_pending, [&](const WgmmaReads& reads) {
        require(checksum(*warp.block, reads.chunks) == reads.checksum, "shared memory changed under a wgmma in flight");
      });
      return true;
    };
  }
  const auto form = form_of(s);
  return form ? start_wgmma(s, *form) : Action();
}

}  // namespace simulator
