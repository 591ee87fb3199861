// The table of the extension's own kernels. Each kernel's file adds itself when the module is loaded.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <string>
#include <vector>

namespace bbkernels {

struct NativeKernel {
  std::vector<std::string> argument_names;
  // Takes one value for each of `argument_names`, in that order.
  void (*launch)(const int64_t* values, cudaStream_t stream);
};

// Defining one of these at namespace scope adds a kernel to the table. See common/registration.h.
struct Registration {
  Registration(const std::string& name, NativeKernel kernel);
};

// Throws std::invalid_argument, which Python sees as ValueError, for an unknown name.
const NativeKernel& find_native_kernel(const std::string& name);

}  // namespace bbkernels
