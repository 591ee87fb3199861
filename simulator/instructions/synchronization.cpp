// Instructions that can make a warp wait for others.
#include "../machine/global_memory.h"
#include "decoders.h"

namespace simulator {
namespace {

Action initialize_mbarrier(const Statement& s) {
  return each_lane([place = s.operands[0], count = s.register_of(1)](Warp& warp, int lane) {
    const u32 address = place.address(warp, lane);
    const int arrivals = warp[count][lane];
    warp.block->shared(address, 8);  // checks the address
    warp.block->mbarriers[address] = {.arrivals_per_phase = arrivals, .pending_arrivals = arrivals};
  });
}

// The third operand is the bytes to expect with .expect_tx, and otherwise a number of arrivals.
Action arrive_at_mbarrier(const Statement& s) {
  const bool expects_bytes = s.has("expect_tx");
  const bool counts_arrivals = !expects_bytes && s.operands.size() > 2;
  return each_lane([=, place = s.operands[1], third = s.register_of(2)](Warp& warp, int lane) {
    Mbarrier& barrier = warp.block->mbarrier(place.address(warp, lane));
    const u32 amount = warp[third][lane];
    if (expects_bytes) barrier.pending_bytes += amount;
    barrier.pending_arrivals -= counts_arrivals ? amount : 1;
    barrier.flip_if_complete();
  });
}

// Kernels put `try_wait` in a loop. Here it stalls instead of failing, so that a deadlock can be told.
Action wait_at_mbarrier(const Statement& s) {
  return [result = s.register_of(0), place = s.operands[1], parity = s.register_of(2)](Warp& warp, Mask mask) {
    bool all_passed = true;
    for_lanes(mask, [&](int lane) {
      Mbarrier& barrier = warp.block->mbarrier(place.address(warp, lane));
      const int awaited = warp[parity][lane] & 1;
      if (barrier.parity == awaited && barrier.pending_arrivals == 0) {
        for (const PendingCopy& copy : barrier.copies) {
          copy.land();
          barrier.pending_bytes -= copy.size;
        }
        barrier.copies.clear();
        barrier.flip_if_complete();
      }
      warp[result][lane] = barrier.parity != awaited;
      all_passed &= barrier.parity != awaited;
    });
    return all_passed;
  };
}

}  // namespace

// `bar` and `barrier`.
Action named_barrier(const Statement& s) {
  if (s.has("warp")) return do_nothing;  // like any whole-warp instruction, it brings the lanes together
  if (!s.has("sync") && !s.has("arrive")) return {};
  const bool waits = s.has("sync"), counts_threads = s.operands.size() > 1;
  return [=, name = s.register_of(0), threads = s.register_of(1)](Warp& warp, Mask mask) {
    const int lane = std::countr_zero(mask);
    NamedBarrier& barrier = warp.block->named_barriers[warp[name][lane] & 15];
    if (warp.awaited_generation < 0) {  // the first try
      warp.awaited_generation = barrier.generation;
      barrier.expected = counts_threads ? u32(warp[threads][lane]) / kLanes : 0;
      if (++barrier.arrived == barrier.expected) barrier.release();
    }
    if (waits && warp.awaited_generation == barrier.generation) return false;
    warp.awaited_generation = -1;
    return true;
  };
}

Action mbarrier(const Statement& s) {
  if (s.has("init")) return initialize_mbarrier(s);
  if (s.has("arrive")) return arrive_at_mbarrier(s);
  if (s.has("try_wait") && s.has("parity")) return wait_at_mbarrier(s);
  return {};
}

// `griddepcontrol`. The previous launch has always ended here, so waiting only lifts the checks.
Action grid_dependency(const Statement& s) {
  if (!s.has("wait")) return do_nothing;
  return [](Warp&, Mask) {
    global_memory.wait_for_previous_launch();
    return true;
  };
}

// `setmaxnreg`. A warp can take only what other warps of its block have given up, and waits until they
// have. A budget that asks for more is therefore a deadlock, as it is on a GPU.
Action set_register_budget(const Statement& s) {
  return [raises = s.has("inc"), budget = int(s.literal(0))](Warp& warp, Mask) {
    require(warp.register_budget > 0, "setmaxnreg needs the number of registers that the kernel was compiled with");
    require(budget >= 24 && budget <= 256 && budget % 8 == 0, "setmaxnreg takes a multiple of 8 from 24 to 256");
    const int taken = budget - warp.register_budget;
    if (raises ? taken < 0 : taken > 0) {
      throw std::runtime_error("setmaxnreg goes the wrong way from the warp's " + std::to_string(warp.register_budget) +
                               " registers");
    }
    if (taken > warp.block->spare_registers) return false;
    warp.block->spare_registers -= taken;
    warp.register_budget = budget;
    return true;
  };
}

}  // namespace simulator
