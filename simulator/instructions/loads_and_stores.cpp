// `ld`, `st`, `ldmatrix`, `stmatrix` and `cp.async`.
#include "../machine/counters.h"
#include "../machine/global_memory.h"
#include "decoders.h"

namespace simulator {
namespace {

enum class Space { kGlobal, kShared, kParameter };

// A load or store of `values.size()` elements in each lane.
template <class Element>
Action transfer(bool loads, Space space, const Operand& place, const vector<int>& values) {
  const u32 size = sizeof(Element) * values.size();
  const auto in_lane = [=](Warp& warp, int lane) {
    const u64 address = place.address(warp, lane);
    Element staged[8];
    Element* data = staged;
    if (space == Space::kShared) data = reinterpret_cast<Element*>(warp.block->shared(address, size));
    if (space == Space::kParameter) data = reinterpret_cast<Element*>(address);
    if (space == Space::kGlobal) require((address & (size - 1)) == 0, "a global access is misaligned");
    if (loads) {
      if (space == Space::kGlobal) global_memory.read(data, address, size);
      for (size_t i = 0; i < values.size(); ++i) warp[values[i]][lane] = data[i];
    } else {
      for (size_t i = 0; i < values.size(); ++i) data[i] = warp[values[i]][lane];
      if (space == Space::kGlobal) global_memory.write(address, data, size);
    }
  };
  return [=](Warp& warp, Mask mask) {
    const Register addresses = warp.registers[place.registers[0]];  // which a load may overwrite
    for_lanes(mask, [&](int lane) { in_lane(warp, lane); });
    if (space == Space::kShared) count_shared_access(addresses.lanes, place.offset, mask, size);
    if (space == Space::kGlobal) count_global_access(addresses.lanes, place.offset, mask, true);
    return true;
  };
}

// `cp.async to, from, size, bytes_to_read`, which fills the rest of `size` with zeros.
Action start_async_copy(const Statement& s) {
  const Operand to = s.operands[0], from = s.operands[1];
  const u32 size = s.literal(2);
  const int bytes_to_read = s.register_of(s.operands.size() > 3 ? 3 : 2);
  return [=](Warp& warp, Mask mask) {
    Mask reading = 0;
    for_lanes(mask, [&](int lane) {
      PendingCopy copy{warp.block->shared(to.address(warp, lane), size), size};
      if (const u32 bytes = warp[bytes_to_read][lane]) {
        const u64 source = from.address(warp, lane);
        require(source % size == 0 && bytes <= size, "a global access is misaligned");
        global_memory.read(copy.data, source, bytes);
        reading |= 1u << lane;
      }
      copy.poison_target();
      warp.async_copies[lane].add(copy);
    });
    // The data passes through L1 and shared memory once, not twice.
    count_global_access(warp[from.registers[0]], from.offset, reading, false);
    count_shared_access(warp[to.registers[0]], to.offset, mask, size);
    return true;
  };
}

}  // namespace

Action load_or_store(const Statement& s) {
  const bool shared = s.has("shared") || s.has("shared::cta") || s.has("shared::cluster");
  if (!shared && !s.has("param") && !s.has("global")) return {};
  Space space = Space::kGlobal;
  if (shared) space = Space::kShared;
  if (s.has("param")) space = Space::kParameter;
  const bool loads = s.operation() == "ld";
  const Operand &place = s.operands[loads ? 1 : 0], &values = s.operands[loads ? 0 : 1];
  return with_integer(s.type(), [&]<class T>(T) { return transfer<T>(loads, space, place, values.registers); });
}

// Each register is an 8x8 matrix of 16-bit values, whose rows eight lanes address.
// Lane l holds two neighbours of row l / 4, or with .trans of that column.
Action load_or_store_matrices(const Statement& s) {
  if (!s.has("m8n8")) return {};
  const bool loads = s.operation() == "ldmatrix", transposed = s.has("trans");
  const Operand place = s.operands[loads ? 1 : 0];
  const vector<int> matrices = s.operands[loads ? 0 : 1].registers;
  return [=](Warp& warp, Mask) {
    const int row_count = 8 * matrices.size();
    count_shared_access(warp[place.registers[0]], place.offset, first_lanes(row_count), 16);
    u16* all_rows[kLanes];
    for (int lane = 0; lane < row_count; ++lane)
      all_rows[lane] = reinterpret_cast<u16*>(warp.block->shared(place.address(warp, lane), 16));
    for (size_t matrix = 0; matrix < matrices.size(); ++matrix) {
      u16** rows = all_rows + 8 * matrix;
      for (int lane = 0; lane < kLanes; ++lane) {
        const int row = lane / 4, column = lane % 4 * 2;
        u16& low = transposed ? rows[column][row] : rows[row][column];
        u16& high = transposed ? rows[column + 1][row] : rows[row][column + 1];
        u64& pair = warp[matrices[matrix]][lane];
        if (loads) {
          pair = low | u32(high) << 16;
        } else {
          low = pair;
          high = pair >> 16;
        }
      }
    }
    return true;
  };
}

Action async_copy(const Statement& s) {
  if (s.has("ca") || s.has("cg")) return start_async_copy(s);
  const bool commits = s.has("commit_group") || s.has("wait_all");
  const bool waits = s.has("wait_group") || s.has("wait_all");
  if (!commits && !waits) return {};
  const u32 left_pending = s.has("wait_group") ? s.literal(0) : 0;
  return each_lane([=](Warp& warp, int lane) {
    if (commits) warp.async_copies[lane].commit();
    if (waits) warp.async_copies[lane].wait(left_pending, [](const PendingCopy& copy) { copy.land(); });
  });
}

}  // namespace simulator
