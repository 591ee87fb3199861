// The simulated GPU as the host sees it: what it is told of the chip, and functions that it can launch.
#pragma once

#include <cuda.h>

#include <memory>

#include "../machine/counters.h"
#include "../machine/scheduler.h"

namespace simulator {

struct FinishedLaunch {
  string entry;
  Counters counters;
};

struct Device {
  int driver_version = CUDA_VERSION;
  u32 shared_memory = 0;            // the most that a block may use
  std::map<string, int> registers;  // for each thread, by entry, as ptxas decided
  vector<FinishedLaunch> finished;  // since the host last took them
};

inline Device device;

// An entry of a PTX module. It is assembled when it is first needed.
class Function {
 public:
  Function(const string* module, string entry) : module_(module), entry_(std::move(entry)) {}

  const string& entry() const { return entry_; }
  size_t parameter_count() { return kernel().parameters.size(); }
  void allow_dynamic_shared(u32 bytes);
  // `arguments` points to each parameter's value. The launch is over when this returns.
  void launch(LaunchShape shape, void** arguments);

 private:
  Kernel& kernel();

  const string* module_;
  string entry_;
  std::unique_ptr<Kernel> kernel_;
  u32 most_dynamic_shared_ = 48 * 1024;
};

}  // namespace simulator
