// A list of launches, recorded once and replayed with each call's pointers and stream.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "kernels.h"

namespace bbkernels {

// An argument is `second`, added to the call's pointer number `first` unless that is negative.
using Slots = std::vector<std::pair<int, int64_t>>;

uintptr_t load_kernel(const std::string& cubin, const std::string& name, int shared, int device);

class Plan {
 public:
  explicit Plan(int device) : device_(device) {}

  // False, and nothing is added, if the kernel declares another number of parameters.
  bool add_compiled(uintptr_t function, unsigned blocks_x, unsigned blocks_y, unsigned threads, unsigned shared,
                    bool overlap, Slots slots);
  void add_native(const std::string& name, Slots slots);
  void run(const std::vector<int64_t>& pointers, uintptr_t stream) const;

 private:
  struct Launch {
    const NativeKernel* native;
    CUfunction function;
    unsigned blocks_x, blocks_y, threads, shared;
    bool overlap;
    Slots slots;
  };
  void add(Launch launch);

  int device_;
  size_t pointers_ = 0, most_slots_ = 0;
  std::vector<Launch> launches_;
};

}  // namespace bbkernels
