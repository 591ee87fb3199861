// Makes a kernel callable from Python. A new kernel needs only its own .cu file, like hopper/stem.cu, which:
//
//   1. lists its arguments as FIELD(type, name), one of them `bfloat16`, and passes the list to DECLARE_ARGUMENTS;
//   2. defines `Launcher<T>::run(const Arguments&, cudaStream_t)`;
//   3. defines `const Registration registration = register_kernel<Arguments, Launcher>("its_name");`.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "../runtime/native_kernels.h"

// Declares `struct Arguments` and the names of its fields, which Python reads with `argument_names`.
#define DECLARE_ARGUMENTS(FIELDS)                                               \
  struct Arguments {                                                            \
    static std::vector<std::string> names() { return {FIELDS(ARGUMENT_NAME)}; } \
    FIELDS(ARGUMENT_FIELD)                                                      \
  }
#define ARGUMENT_NAME(type, name) #name,
#define ARGUMENT_FIELD(type, name)                                                           \
  static_assert(sizeof(type) == sizeof(int64_t), "a plan passes every argument as 64 bits"); \
  type name;

namespace bbkernels {

// Runs `Launcher<T>`, where the argument `bfloat16` chooses the element type T.
template <class Arguments, template <class> class Launcher>
void launch_from_values(const int64_t* values, cudaStream_t stream) {
  Arguments args;
  std::memcpy(&args, values, sizeof args);
  if (args.bfloat16) {
    Launcher<__nv_bfloat16>::run(args, stream);
  } else {
    Launcher<__half>::run(args, stream);
  }
}

template <class Arguments, template <class> class Launcher>
Registration register_kernel(const std::string& name) {
  return Registration(name, {Arguments::names(), launch_from_values<Arguments, Launcher>});
}

}  // namespace bbkernels
