// `cp.async.bulk.tensor`: TMA's copies of a box between a tensor and a tile in shared memory.
#include "../machine/counters.h"
#include "../machine/global_memory.h"
#include "decoders.h"
#include "tensor_map.h"

namespace simulator {
namespace {

struct Box {
  TensorMap map;
  u32 tile;                 // its shared address
  vector<i64> corner;       // its first element's coordinates
  vector<i64> tap_offsets;  // in im2col mode, for each spatial axis

  // Calls visit(shared address, global address, bytes inside the tensor) for each 16 bytes.
  template <class Visit>
  void for_chunks(Visit visit) const {
    require(tile % 128 == 0, "a TMA tile must start on 128 bytes");
    require(corner.size() == map.rank && map.im2col == !tap_offsets.empty(),
            "the tensor map is of another rank or mode");
    const i64 first_byte = corner[0] * map.element_bytes;
    const i64 row_bytes = map.box[0] * map.element_bytes;
    const i64 tensor_row_bytes = i64(map.sizes[0]) * map.element_bytes;
    require(first_byte % 16 == 0, "a TMA box must start on 16 bytes of its tensor");

    vector<i64> position = corner;
    u32 in_tile = tile;
    for (u32 row = 0, count = rows(); row < count; ++row) {
      const auto [address, inside] = locate_row(position);
      counters.shared_bytes += row_bytes;
      if (inside) counters.l2_bytes += row_bytes;
      for (i64 byte = first_byte; byte < first_byte + row_bytes; byte += 16, in_tile += 16) {
        const i64 present = inside && byte >= 0 ? std::clamp<i64>(tensor_row_bytes - byte, 0, 16) : 0;
        visit(swizzled(in_tile, map.swizzle_bytes), address + byte, present);
      }
      step(position);
    }
  }

  u32 rows() const {
    if (map.im2col) return map.box[1];
    u32 count = 1;
    for (int axis = 1; axis < map.rank; ++axis) count *= map.box[axis];
    return count;
  }

  // A row's address, and whether it lies inside the tensor.
  std::pair<u64, bool> locate_row(const vector<i64>& position) const {
    u64 address = map.data;
    bool inside = true;
    for (size_t axis = 1; axis < map.rank; ++axis) {
      const i64 index = position[axis] + (axis <= tap_offsets.size() ? tap_offsets[axis - 1] : 0);
      inside &= index >= 0 && index < map.sizes[axis];
      address += index * map.strides[axis];
    }
    return {address, inside};
  }

  // Moves to the next row. A tiled box wraps at its own edges, and an im2col box at the image's corners.
  void step(vector<i64>& position) const {
    for (int axis = 1; axis < map.rank; ++axis) {
      ++position[axis];
      if (axis == map.rank - 1) return;
      const i64 end = map.im2col ? i64(map.sizes[axis]) + map.upper_corner[axis - 1] : corner[axis] + map.box[axis];
      if (position[axis] < end) return;
      position[axis] = map.im2col ? map.lower_corner[axis - 1] : corner[axis];
    }
  }
};

// `tensor` is [tensor map, {coordinates}].
Box box_of(Warp& warp, int lane, const Operand& tensor, const Operand& tile) {
  Box box{*reinterpret_cast<const TensorMap*>(tensor.address(warp, lane)), u32(tile.address(warp, lane))};
  require(box.map.data, "the tensor map is empty");
  for (size_t i = 1; i < tensor.registers.size(); ++i) box.corner.push_back(int32_t(warp[tensor.registers[i]][lane]));
  return box;
}

// What lies outside the tensor reads as zero.
Action load(const Statement& s) {
  const Operand tile = s.operands[0], tensor = s.operands[1], barrier = s.operands[2];
  const vector<int> tap_offsets = s.has("im2col") ? s.operands[3].registers : vector<int>();
  return each_lane([=](Warp& warp, int lane) {
    Box box = box_of(warp, lane, tensor, tile);
    for (int offset : tap_offsets) box.tap_offsets.push_back(u16(warp[offset][lane]));
    auto& copies = warp.block->mbarrier(barrier.address(warp, lane)).copies;
    box.for_chunks([&](u32 to, u64 from, u64 size) {
      PendingCopy& copy = copies.emplace_back(PendingCopy{warp.block->shared(to, 16), 16});
      if (size) global_memory.read(copy.data, from, size);
      copy.poison_target();
    });
  });
}

// What lies outside the tensor is not written. The tile is read only when the store is waited for.
Action store(const Statement& s) {
  const Operand tensor = s.operands[0], tile = s.operands[1];
  return each_lane([=](Warp& warp, int lane) {
    const Box box = box_of(warp, lane, tensor, tile);
    require(std::ranges::min(box.corner) >= 0, "a TMA box cannot be stored at negative coordinates");
    warp.tma_stores[lane].add([box, block = warp.block] {
      box.for_chunks([&](u32 from, u64 to, u64 size) {
        if (size) global_memory.write(to, block->shared(from, 16), size);
      });
    });
  });
}

}  // namespace

Action bulk_copy(const Statement& s) {
  if (s.has("prefetch")) return do_nothing;
  if (s.has("commit_group")) return each_lane([](Warp& warp, int lane) { warp.tma_stores[lane].commit(); });
  if (s.has("wait_group")) {
    return each_lane([left_pending = s.literal(0)](Warp& warp, int lane) {
      warp.tma_stores[lane].wait(left_pending, [](const auto& store) { store(); });
    });
  }
  if (!s.has("tensor") || s.has("multicast::cluster") || s.has("reduce")) return {};
  return s.has("bulk_group") ? store(s) : load(s);
}

}  // namespace simulator
