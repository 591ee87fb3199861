// As much of the CUDA runtime as csrc and nvcc's generated code use, on top of driver_api.cpp.
#include <cuda_runtime_api.h>

#include <cstdlib>

#include "device.h"
#include "errors.h"

using namespace simulator;

namespace {

// The runtime names a kernel by its host-side stub. A function, since kernels register before main.
std::map<const void*, CUfunction>& functions_by_stub() {
  static std::map<const void*, CUfunction> functions;
  return functions;
}

}  // namespace

// ---- What nvcc's generated code calls

extern "C" {

// Built with --no-compress, a fat binary holds its PTX as text.
CUmodule __cudaRegisterFatBinary(void** wrapper) {
  struct Header {
    u64 magic_and_version, size;
  };
  const auto* binary = static_cast<const Header*>(wrapper[1]);
  const void* ptx = memmem(binary + 1, binary->size, ".version", strlen(".version"));
  CUmodule module;
  cuModuleLoadData(&module, ptx ? ptx : "");
  return module;
}

void __cudaRegisterFunction(CUmodule module, const void* stub, char*, const char* entry) {
  cuModuleGetFunction(&functions_by_stub()[stub], module, entry);
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}

// Linked for the <<<...>>> syntax and for managed variables, which csrc does not use.
void __cudaInitModule() { abort(); }
void __cudaPopCallConfiguration() { abort(); }
void __cudaGetKernel() { abort(); }
void __cudaLaunchKernel() { abort(); }
}

// ---- What csrc calls

const char* cudaGetErrorString(cudaError_t) { return last_error.c_str(); }

cudaError_t cudaSetDevice(int) { return cudaSuccess; }

cudaError_t cudaGetDevice(int* index) {
  *index = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = device.driver_version;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
#define ENTRY(FUNCTION)                          \
  {                                              \
    #FUNCTION, reinterpret_cast<void*>(FUNCTION) \
  }
  static const std::map<string, void*> entries = {
      ENTRY(cuFuncGetParamInfo),      ENTRY(cuFuncSetAttribute),     ENTRY(cuGetErrorString),
      ENTRY(cuLaunchKernelEx),        ENTRY(cuModuleGetFunction),    ENTRY(cuModuleLoadData),
      ENTRY(cuTensorMapEncodeIm2col), ENTRY(cuTensorMapEncodeTiled),
  };
#undef ENTRY
  *out = entries.contains(name) ? entries.at(name) : nullptr;
  return cudaSuccess;
}

// The runtime's attributes have the driver's numbers and layout.
cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int value) {
  return cudaError_t(cuFuncSetAttribute(functions_by_stub().at(stub), CUfunction_attribute(attribute), value));
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub, void** arguments) {
  static_assert(sizeof(cudaLaunchAttribute) == sizeof(CUlaunchAttribute));
  const dim3 grid = config->gridDim, block = config->blockDim;
  const CUlaunchConfig for_driver{grid.x,
                                  grid.y,
                                  grid.z,
                                  block.x,
                                  block.y,
                                  block.z,
                                  u32(config->dynamicSmemBytes),
                                  config->stream,
                                  reinterpret_cast<CUlaunchAttribute*>(config->attrs),
                                  config->numAttrs};
  return cudaError_t(cuLaunchKernelEx(&for_driver, functions_by_stub().at(stub), arguments, nullptr));
}
