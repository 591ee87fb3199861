#include "global_memory.h"

#include <algorithm>
#include <cstring>

#include "counters.h"

namespace simulator {

void GlobalMemory::allow(const vector<std::pair<u64, u64>>& allocations) {
  *this = {};
  for (const auto& [address, size] : allocations) {
    auto* writers = static_cast<u32*>(calloc(size + 1, sizeof(u32)));
    require(writers, "the host is out of memory");
    const vector<u32> untouched(size / kSectorBytes + 1);
    allocations_.push_back({address, address + size, {writers, free}, untouched, untouched});
  }
}

void GlobalMemory::begin_launch() {
  previous_launch_ = launch_;
  launch_ = block_ + 1;
}

void GlobalMemory::begin_block(bool overlaps) {
  ++block_;
  overlapping_ = overlaps;
}

u32* GlobalMemory::touch(u64 address, u64 size, bool writes) {
  if (!recent_ || !recent_->holds(address, size)) {
    const auto found = std::ranges::find_if(allocations_, [&](const auto& one) { return one.holds(address, size); });
    require(found != allocations_.end(), "a global access is out of bounds");
    recent_ = &*found;
  }
  const u64 offset = address - recent_->begin;
  u32& last_launch = (writes ? recent_->sector_writes : recent_->sector_reads)[offset / kSectorBytes];
  if (last_launch != launch_) counters.dram_bytes += kSectorBytes;
  last_launch = launch_;
  return &recent_->writers[offset];
}

void GlobalMemory::read(void* to, u64 address, u64 size) {
  const u32* writers = touch(address, size, false);
  const auto* from = reinterpret_cast<const u8*>(address);
  u32 latest_writer = 0;
  for (u64 i = 0; i < size; ++i) {
    // A kernel may load what another block of its launch wrote, as a wide load does, but must not use it.
    static_cast<u8*>(to)[i] = is_rival(writers[i]) ? kPoison : from[i];
    latest_writer = std::max(latest_writer, writers[i]);
  }
  require(!overlapping_ || latest_writer < previous_launch_,
          "reads the previous launch's output before griddepcontrol.wait");
}

void GlobalMemory::write(u64 address, const void* from, u64 size) {
  require(!overlapping_, "writes before griddepcontrol.wait");
  u32* writers = touch(address, size, true);
  const auto* old_bytes = reinterpret_cast<const u8*>(address);
  const auto* new_bytes = static_cast<const u8*>(from);
  bool races = false;
  for (u64 i = 0; i < size; ++i) {
    // Writing back what was read harms no one, even if adding zero to it has turned -0 into +0.
    const bool clears_sign = old_bytes[i] == 0x80 && new_bytes[i] == 0;
    if (old_bytes[i] == new_bytes[i] || clears_sign) continue;
    races |= is_rival(writers[i]);
    writers[i] = block_;
  }
  require(!races, "overwrites what another block of this launch wrote");
  std::memcpy(reinterpret_cast<void*>(address), from, size);
}

}  // namespace simulator
