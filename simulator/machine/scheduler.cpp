#include "scheduler.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "counters.h"
#include "global_memory.h"

namespace simulator {
namespace {

std::mt19937 generator;

// ---- One warp

// Orders the paths by address, and joins those that have met. Running the lowest first lets it catch up.
void reconverge(vector<Path>& paths) {
  std::ranges::sort(paths, {}, &Path::next);
  for (int i = int(paths.size()) - 1; i > 0; --i) {
    if (paths[i].next != paths[i - 1].next) continue;
    paths[i - 1].lanes |= paths[i].lanes;
    paths[i - 1].stalled = false;
    paths.erase(paths.begin() + i);
  }
}

void wake(vector<Path>& paths) {
  for (Path& path : paths) path.stalled = false;
}

Mask guarded_lanes(const Instruction& instruction, Warp& warp, Mask lanes) {
  if (instruction.guard < 0) return lanes;
  const u64* predicate = warp[instruction.guard];
  Mask set = 0;
  for (int lane = 0; lane < kLanes; ++lane) set |= Mask(predicate[lane] & 1) << lane;
  return lanes & (instruction.guard_negated ? ~set : set);
}

// Takes `leaving` out of a path, by an exit or by a branch that the other lanes do not take.
void diverge(Warp& warp, vector<Path>::iterator path, const Instruction& instruction, Mask leaving) {
  path->lanes &= ~leaving;
  if (!path->lanes) warp.paths.erase(path);
  if (instruction.kind == Instruction::kBranch) {
    warp.paths.push_back({instruction.target, leaving});
  } else {
    warp.live_lanes &= ~leaving;
    if (!warp.live_lanes) --warp.block->live_warps;
  }
  wake(warp.paths);
}

// False if the instruction must wait.
bool act(const Instruction& instruction, Warp& warp, const Path& path, Mask lanes) {
  if (instruction.kind == Instruction::kWholeWarp && path.lanes != warp.live_lanes) return false;
  try {
    return instruction.action(warp, lanes);
  } catch (const std::exception& error) {
    throw std::runtime_error(error.what() + (", in warp " + std::to_string(warp.index)) + " at: " + instruction.text);
  }
}

// Runs a path until it must wait or the warp's paths change. Beside other paths it takes a single step,
// since it may meet one of them.
void follow(const Kernel& kernel, Warp& warp, vector<Path>::iterator path) {
  do {
    const Instruction& instruction = kernel.code[path->next];
    const Mask lanes = guarded_lanes(instruction, warp, path->lanes);
    if (lanes && instruction.action && !act(instruction, warp, *path, lanes)) {
      path->stalled = true;
      return;
    }
    ++counters.instructions;
    ++path->next;
    if (!lanes || instruction.action) continue;
    if (instruction.kind == Instruction::kExit || lanes != path->lanes) return diverge(warp, path, instruction, lanes);
    path->next = instruction.target;
  } while (warp.paths.size() == 1);
}

// Runs a warp until all its paths wait or have exited.
void advance(const Kernel& kernel, Warp& warp) {
  wake(warp.paths);
  while (true) {
    reconverge(warp.paths);
    const auto path = std::ranges::find(warp.paths, false, &Path::stalled);
    if (path == warp.paths.end()) return;
    follow(kernel, warp, path);
  }
}

// ---- One block

u64 special_register(const string& name, const LaunchShape& shape, u64 block_number, int thread) {
  if (name == "%tid.x") return thread;
  if (name == "%laneid") return thread % kLanes;
  if (name == "%warpid") return thread / kLanes;
  if (name == "%ntid.x") return shape.threads;
  if (name == "%ctaid.x") return block_number % shape.grid[0];
  if (name == "%ctaid.y") return block_number / shape.grid[0] % shape.grid[1];
  if (name == "%ctaid.z") return block_number / shape.grid[0] / shape.grid[1];
  if (name.starts_with("%nctaid.")) return shape.grid[name.back() - 'x'];
  throw std::runtime_error("not simulated: " + name);
}

void start(const Kernel& kernel, const LaunchShape& shape, u64 block_number, Warp& warp) {
  const int first_thread = kLanes * warp.index;
  for (const auto& [name, number] : kernel.specials) {
    for (int lane = 0; lane < kLanes; ++lane)
      warp[number][lane] = special_register(name, shape, block_number, first_thread + lane);
  }
  warp.live_lanes = first_lanes(std::min<int>(kLanes, shape.threads - first_thread));
  warp.paths = {{0, warp.live_lanes}};
  warp.register_budget = (shape.registers_at_entry + 7) / 8 * 8;  // registers are handed out in eights
  warp.awaited_generation = -1;
  warp.awaited_standstill = -1;
  warp.wgmmas.clear();
  for (auto& copies : warp.async_copies) copies.clear();
  for (auto& stores : warp.tma_stores) stores.clear();
}

// A barrier for all warps also opens when those that have not come to it exit.
bool release_full_barriers(Block& block) {
  bool released = false;
  for (NamedBarrier& barrier : block.named_barriers) {
    if (barrier.arrived == 0 || barrier.arrived < (barrier.expected ? barrier.expected : block.live_warps)) continue;
    barrier.release();
    released = true;
  }
  return released;
}

string describe_deadlock(const Kernel& kernel, vector<Warp*> warps) {
  std::ranges::sort(warps, {}, &Warp::index);
  string message = "deadlock, with the warps waiting at:";
  for (const Warp* warp : warps) {
    for (const Path& path : warp->paths)
      message += "\n  warp " + std::to_string(warp->index) + ": " + kernel.code[path.next].text;
  }
  return message;
}

void run_block(const Kernel& kernel, Block& block, vector<Warp*>& warps) {
  while (block.live_warps) {
    const u64 instructions_before = counters.instructions;
    std::ranges::shuffle(warps, generator);
    for (Warp* warp : warps) advance(kernel, *warp);
    if (release_full_barriers(block) || counters.instructions > instructions_before) continue;
    if (!block.delaying) throw std::runtime_error(describe_deadlock(kernel, warps));
    block.delaying = false;
    ++block.standstills;
  }
  for (const Warp* warp : warps) {
    for (const auto& stores : warp->tma_stores)
      require(stores.empty(), "a block ends while a TMA store may read its shared memory");
  }
}

// The same warps serve every block and launch, since their registers are megabytes.
vector<Warp*> prepare_warps(const Kernel& kernel, u32 threads, Block& block) {
  static vector<Warp> pool(1024 / kLanes);
  vector<Warp*> warps;
  for (u32 index = 0; index * kLanes < threads; ++index) {
    Warp& warp = pool[index];
    warp.block = &block;
    warp.index = index;
    if (warp.registers.size() < size_t(kernel.registers)) warp.registers.resize(kernel.registers);
    for (const auto& [value, number] : kernel.literals) std::fill_n(warp[number], kLanes, value);
    warps.push_back(&warp);
  }
  return warps;
}

}  // namespace

void run(const Kernel& kernel, const LaunchShape& shape) {
  Block block;
  vector<Warp*> warps = prepare_warps(kernel, shape.threads, block);
  vector<u64> block_numbers(u64(shape.grid[0]) * shape.grid[1] * shape.grid[2]);
  std::iota(block_numbers.begin(), block_numbers.end(), 0);
  std::ranges::shuffle(block_numbers, generator);

  counters = {};
  global_memory.begin_launch();
  bool has_waited = false;
  for (u64 number : block_numbers) {
    block = {.memory = std::move(block.memory), .live_warps = u32(warps.size())};
    block.memory.assign(kSharedBase + kernel.static_shared_bytes + shape.dynamic_shared_bytes, kPoison);
    global_memory.begin_block(shape.overlaps);
    for (Warp* warp : warps) start(kernel, shape, number, *warp);
    run_block(kernel, block, warps);
    has_waited |= !global_memory.overlapping();
  }
  // Otherwise the next launch's wait for this one would not cover the launch before.
  require(has_waited, "an overlapping launch never executes griddepcontrol.wait");
}

void seed_scheduler(u32 seed) { generator.seed(seed); }

bool wgmma_is_late(Warp& warp) {
  Block& block = *warp.block;
  if (warp.awaited_standstill < 0 && generator() % 2) warp.awaited_standstill = block.standstills;
  if (warp.awaited_standstill == block.standstills) {
    block.delaying = true;
    return true;
  }
  warp.awaited_standstill = -1;
  return false;
}

}  // namespace simulator
