// A list of launches, recorded once and replayed with each call's pointers and stream.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "native_kernels.h"

namespace bbkernels {

// An argument is (pointer index, offset): the offset plus that pointer of the call, or alone if the index is negative.
using Slots = std::vector<std::pair<int, int64_t>>;

// Loads a kernel that Triton compiled, and returns its CUfunction.
uintptr_t load_kernel(const std::string& cubin, const std::string& name, int shared_bytes, int device);

class Plan {
 public:
  explicit Plan(int device) : device_(device) {}

  // Adds a kernel from `load_kernel`. With `overlap` it may start before the previous one ends.
  // False, and nothing is added, if the kernel declares another number of parameters.
  bool add_compiled(uintptr_t function_handle, unsigned blocks_x, unsigned blocks_y, unsigned threads,
                    unsigned shared_bytes, bool overlap, Slots slots);
  // Adds one of the extension's own kernels. The slots follow the order of its `argument_names`.
  void add_native(const std::string& name, Slots slots);
  void run(const std::vector<int64_t>& pointers, uintptr_t stream_handle) const;

 private:
  struct Launch {
    Slots slots;
    // A native kernel configures its own launch, and leaves the fields after this one unused.
    const NativeKernel* native = nullptr;
    CUfunction function = nullptr;
    unsigned blocks_x = 0;
    unsigned blocks_y = 0;
    unsigned threads = 0;
    unsigned shared_bytes = 0;
    bool overlap = false;
  };
  void add(Launch launch);

  int device_;
  size_t pointer_count_ = 0;
  size_t max_slots_ = 0;
  std::vector<Launch> launches_;
};

}  // namespace bbkernels
