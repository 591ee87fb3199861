#include "plan.h"

#include <algorithm>

#include "driver.h"

namespace bbkernels {
namespace {

bool has_parameter(CUfunction function, size_t index) {
  static const auto get_parameter_info = driver_function<decltype(cuFuncGetParamInfo)>("cuFuncGetParamInfo");
  size_t offset, size;
  return get_parameter_info(function, index, &offset, &size) == CUDA_SUCCESS;
}

}  // namespace

uintptr_t load_kernel(const std::string& cubin, const std::string& name, int shared_bytes, int device) {
  check(cudaSetDevice(device), "cudaSetDevice");
  CUmodule module;
  CUfunction function;
  DRIVER(cuModuleLoadData, &module, cubin.data());
  DRIVER(cuModuleGetFunction, &function, module, name.c_str());
  DRIVER(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes);
  return reinterpret_cast<uintptr_t>(function);
}

bool Plan::add_compiled(uintptr_t function_handle, unsigned blocks_x, unsigned blocks_y, unsigned threads,
                        unsigned shared_bytes, bool overlap, Slots slots) {
  const auto function = reinterpret_cast<CUfunction>(function_handle);
  if (slots.empty()) return false;
  if (!has_parameter(function, slots.size() - 1)) return false;
  if (has_parameter(function, slots.size())) return false;
  Launch launch;
  launch.slots = std::move(slots);
  launch.function = function;
  launch.blocks_x = blocks_x;
  launch.blocks_y = blocks_y;
  launch.threads = threads;
  launch.shared_bytes = shared_bytes;
  launch.overlap = overlap;
  add(std::move(launch));
  return true;
}

void Plan::add_native(const std::string& name, Slots slots) {
  const NativeKernel& kernel = find_native_kernel(name);
  const size_t expected = kernel.argument_names.size();
  if (slots.size() != expected)
    throw std::invalid_argument("The extension's " + name + " takes " + std::to_string(expected) +
                                " arguments, but got " + std::to_string(slots.size()) + "; reinstall bbkernels");
  Launch launch;
  launch.slots = std::move(slots);
  launch.native = &kernel;
  add(std::move(launch));
}

void Plan::add(Launch launch) {
  for (const auto& [pointer_index, offset] : launch.slots) {
    if (pointer_index >= 0) pointer_count_ = std::max(pointer_count_, size_t(pointer_index) + 1);
  }
  max_slots_ = std::max(max_slots_, launch.slots.size());
  launches_.push_back(std::move(launch));
}

void Plan::run(const std::vector<int64_t>& pointers, uintptr_t stream_handle) const {
  if (pointers.size() < pointer_count_)
    throw std::invalid_argument("The plan needs " + std::to_string(pointer_count_) + " tensors, but got " +
                                std::to_string(pointers.size()));
  // Autograd's threads start with no current context.
  check(cudaSetDevice(device_), "cudaSetDevice");
  const auto stream = reinterpret_cast<CUstream>(stream_handle);
  CUlaunchAttribute overlap{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  overlap.value.programmaticStreamSerializationAllowed = 1;
  // The driver reads as many low bytes of each value as the kernel declares.
  std::vector<int64_t> values(max_slots_);
  std::vector<void*> addresses;
  for (int64_t& value : values) addresses.push_back(&value);
  for (const Launch& launch : launches_) {
    for (size_t i = 0; i < launch.slots.size(); ++i) {
      const auto& [pointer_index, offset] = launch.slots[i];
      values[i] = pointer_index < 0 ? offset : pointers[pointer_index] + offset;
    }
    if (launch.native) {
      launch.native->launch(values.data(), stream);
      continue;
    }
    CUlaunchConfig config{};
    config.gridDimX = launch.blocks_x;
    config.gridDimY = launch.blocks_y;
    config.gridDimZ = 1;
    config.blockDimX = launch.threads;
    config.blockDimY = 1;
    config.blockDimZ = 1;
    config.sharedMemBytes = launch.shared_bytes;
    config.hStream = stream;
    config.attrs = &overlap;
    config.numAttrs = launch.overlap ? 1 : 0;
    DRIVER(cuLaunchKernelEx, &config, launch.function, addresses.data(), nullptr);
  }
}

}  // namespace bbkernels
