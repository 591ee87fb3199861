// As much of libcuda as Triton's launcher needs. It runs nothing, and shows each launch to `observer`.
#include <stdint.h>

void (*observer)(const void* config, void** parameters);

int cuLaunchKernelEx(const void* config, void* function, void** parameters, void** extra) {
  if (observer) observer(config, parameters);
  return 0;
}

#define ANSWER(name, type, value) \
  int name(type* out) {           \
    *out = value;                 \
    return 0;                     \
  }

ANSWER(cuCtxGetCurrent, intptr_t, 1)
ANSWER(cuModuleLoadData, intptr_t, 1)
ANSWER(cuModuleGetFunction, intptr_t, 1)
ANSWER(cuDeviceGet, int, 0)
ANSWER(cuDeviceGetAttribute, int, 232448)  // shared memory
ANSWER(cuFuncGetAttribute, int, 1024)      // threads

#define IGNORE(name) \
  int name() { return 0; }

IGNORE(cuFuncSetAttribute)
IGNORE(cuFuncSetCacheConfig)
IGNORE(cuModuleUnload)

// Linked, but never called.
#define REFUSE(name) \
  int name() { return 1; }

REFUSE(cuCtxGetDevice)
REFUSE(cuCtxGetLimit)
REFUSE(cuCtxSetCurrent)
REFUSE(cuCtxSetLimit)
REFUSE(cuDeviceGetCount)
REFUSE(cuDevicePrimaryCtxRetain)
REFUSE(cuDriverGetVersion)
REFUSE(cuGetErrorString)
REFUSE(cuInit)
REFUSE(cuPointerGetAttribute)
REFUSE(cuPointerGetAttributes)
