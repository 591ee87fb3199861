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
  int devices = 0;
  const cudaError_t code = cudaGetDeviceCount(&devices);
  if (code != cudaSuccess) return cudaGetErrorString(code);
  // The runtime starts on any driver of its major version, even one that lacks what we call.
  int version = 0;
  cudaDriverGetVersion(&version);
  if (version >= kDriverApiVersion) return "";
  const int major = version / 1000;
  const int minor = version % 1000 / 10;
  return "it needs driver 550 or later, and this one is for CUDA " + std::to_string(major) + "." +
         std::to_string(minor);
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
  const auto get_error_string = driver_function<decltype(cuGetErrorString)>("cuGetErrorString");
  get_error_string(code, &text);
  throw std::runtime_error(std::string(what) + ": " + text);
}

// Calls a driver function, which is looked up once, and throws if it fails.
#define DRIVER(name, ...)                                            \
  do {                                                               \
    static const auto call = driver_function<decltype(name)>(#name); \
    check(call(__VA_ARGS__), #name);                                 \
  } while (0)

}  // namespace bbkernels
