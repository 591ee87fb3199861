// Launches a kernel so that it may start before the previous one ends: programmatic dependent launch.
#pragma once

#include <atomic>
#include <cstdint>

#include "../runtime/driver.h"

namespace bbkernels {

// A kernel must opt in to more than 48 KB of shared memory, once on each device.
template <auto KERNEL>
void allow_shared_memory(int shared_bytes) {
  constexpr int kRememberedDevices = 64;
  static std::atomic<uint64_t> prepared_devices{0};
  int device;
  check(cudaGetDevice(&device), "cudaGetDevice");
  const uint64_t device_bit = device < kRememberedDevices ? uint64_t(1) << device : 0;
  if (prepared_devices & device_bit) return;
  check(cudaFuncSetAttribute(KERNEL, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "cudaFuncSetAttribute");
  prepared_devices |= device_bit;
}

// The kernel must call `griddep_wait_and_launch_dependents` before it touches what the previous one may be using.
template <auto KERNEL, class... Values>
void launch(int64_t blocks, int threads, int shared_bytes, cudaStream_t stream, const Values&... values) {
  allow_shared_memory<KERNEL>(shared_bytes);
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream;
  config.attrs = &overlap;
  config.numAttrs = 1;
  check(cudaLaunchKernelEx(&config, KERNEL, values...), "cudaLaunchKernelEx");
}

}  // namespace bbkernels
