#include "plan.h"

#include <algorithm>
#include <map>

#include "driver.h"

namespace bbkernels {

uintptr_t load_kernel(const std::string& cubin, const std::string& name, int shared, int device) {
  check(cudaSetDevice(device), "cudaSetDevice");
  CUmodule module;
  CUfunction function;
  DRIVER(cuModuleLoadData, &module, cubin.data());
  DRIVER(cuModuleGetFunction, &function, module, name.c_str());
  DRIVER(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared);
  return reinterpret_cast<uintptr_t>(function);
}

bool Plan::add_compiled(uintptr_t handle, unsigned blocks_x, unsigned blocks_y, unsigned threads, unsigned shared,
                        bool overlap, Slots slots) {
  static const auto parameter = driver_function<decltype(cuFuncGetParamInfo)>("cuFuncGetParamInfo");
  const auto function = reinterpret_cast<CUfunction>(handle);
  size_t offset, size;
  if (slots.empty() || parameter(function, slots.size() - 1, &offset, &size) != CUDA_SUCCESS ||
      parameter(function, slots.size(), &offset, &size) == CUDA_SUCCESS)
    return false;
  add({nullptr, function, blocks_x, blocks_y, threads, shared, overlap, std::move(slots)});
  return true;
}

void Plan::add_native(const std::string& name, Slots slots) {
  static const std::map<std::string, const NativeKernel*> kernels = {
      {"hopper_dense_layer", &kDenseLayer},       {"hopper_bottleneck", &kBottleneck},
      {"hopper_dense_backward", &kDenseBackward}, {"hopper_stem", &kStem},
      {"hopper_halo_conv", &kHaloConv},
  };
  const auto found = kernels.find(name);
  if (found == kernels.end() || found->second->arguments != slots.size())
    throw std::invalid_argument("The extension has no " + name + " of " + std::to_string(slots.size()) +
                                " arguments; reinstall bbkernels");
  add({found->second, nullptr, 0, 0, 0, 0, true, std::move(slots)});
}

void Plan::add(Launch launch) {
  for (const auto& slot : launch.slots) pointers_ = std::max(pointers_, size_t(slot.first + 1));
  most_slots_ = std::max(most_slots_, launch.slots.size());
  launches_.push_back(std::move(launch));
}

void Plan::run(const std::vector<int64_t>& pointers, uintptr_t handle) const {
  if (pointers.size() < pointers_)
    throw std::invalid_argument("The plan needs " + std::to_string(pointers_) + " tensors, but got " +
                                std::to_string(pointers.size()));
  // Autograd's threads start with no current context.
  check(cudaSetDevice(device_), "cudaSetDevice");
  const auto stream = reinterpret_cast<CUstream>(handle);
  CUlaunchAttribute overlap{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  overlap.value.programmaticStreamSerializationAllowed = 1;
  // The driver reads as many low bytes of each value as the kernel declares.
  std::vector<int64_t> values(most_slots_);
  std::vector<void*> addresses;
  for (int64_t& value : values) addresses.push_back(&value);
  for (const Launch& launch : launches_) {
    std::transform(launch.slots.begin(), launch.slots.end(), values.begin(),
                   [&](const auto& slot) { return (slot.first < 0 ? 0 : pointers[slot.first]) + slot.second; });
    if (launch.native) {
      launch.native->launch(values.data(), stream);
      continue;
    }
    const CUlaunchConfig config{launch.blocks_x, launch.blocks_y, 1,        launch.threads, 1, 1,
                                launch.shared,   stream,          &overlap, launch.overlap};
    DRIVER(cuLaunchKernelEx, &config, launch.function, addresses.data(), nullptr);
  }
}

}  // namespace bbkernels
