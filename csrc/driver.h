// The CUDA driver, reached through the static runtime, so that the module imports where no driver is.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace bbkernels {

constexpr int kDriverApiVersion = 12040;  // the first with cuFuncGetParamInfo, from driver 550 on

// Why the extension cannot work with this machine's driver, or nothing.
inline std::string driver_problem() {
  int devices = 0, version = 0;
  const cudaError_t code = cudaGetDeviceCount(&devices);
  if (code != cudaSuccess) return cudaGetErrorString(code);
  // The runtime starts on any driver of its major version, even one that lacks what we call.
  cudaDriverGetVersion(&version);
  if (version >= kDriverApiVersion) return "";
  return "it needs driver 550 or later, and this one is for CUDA " + std::to_string(version / 1000) + "." +
         std::to_string(version % 1000 / 10);
}

inline void check(cudaError_t code, const char* what) {
  if (code != cudaSuccess) throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(code));
}

template <class Function>
Function* driver_function(const char* name) {
  void* found = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &found, kDriverApiVersion, cudaEnableDefault), name);
  if (!found) throw std::runtime_error(std::string("The CUDA driver lacks ") + name);
  return reinterpret_cast<Function*>(found);
}

inline void check(CUresult code, const char* what) {
  if (code == CUDA_SUCCESS) return;
  const char* text = "unknown error";
  driver_function<decltype(cuGetErrorString)>("cuGetErrorString")(code, &text);
  throw std::runtime_error(std::string(what) + ": " + text);
}

#define DRIVER(name, ...)                                            \
  do {                                                               \
    static const auto call = driver_function<decltype(name)>(#name); \
    check(call(__VA_ARGS__), #name);                                 \
  } while (0)

}  // namespace bbkernels
