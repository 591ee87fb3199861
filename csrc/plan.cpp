#include "plan.h"

#include <algorithm>
#include <map>

#include "driver.h"

namespace bbkernels {

// Building a graph costs as much as a few direct calls, and a short list gains nothing by one.
constexpr size_t kFewestGraphLaunches = 16, kMostHabits = 4;
constexpr int kCallsBeforeGraph = 8;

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
      {"hopper_halo_conv", &kHaloConv},           {"hopper_wide_conv", &kWideConv},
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

void Plan::run(const std::vector<int64_t>& pointers, uintptr_t handle) {
  if (pointers.size() < pointers_)
    throw std::invalid_argument("The plan needs " + std::to_string(pointers_) + " tensors, but got " +
                                std::to_string(pointers.size()));
  // Autograd's threads start with no current context.
  check(cudaSetDevice(device_), "cudaSetDevice");
  const auto stream = reinterpret_cast<cudaStream_t>(handle);
  cudaStreamCaptureStatus capturing;
  check(cudaStreamIsCapturing(stream, &capturing), "cudaStreamIsCapturing");
  const auto graph = launches_.size() >= kFewestGraphLaunches && capturing == cudaStreamCaptureStatusNone
                         ? graph_for(pointers)
                         : nullptr;
  if (graph)
    check(cudaGraphLaunch(graph.get(), stream), "cudaGraphLaunch");
  else
    issue(pointers, stream);
}

std::shared_ptr<CUgraphExec_st> Plan::graph_for(const std::vector<int64_t>& pointers) {
  const std::lock_guard lock(habits_mutex_);
  const auto found =
      std::find_if(habits_.begin(), habits_.end(), [&](const Habit& habit) { return habit.pointers == pointers; });
  if (found == habits_.end())
    habits_.push_front({pointers});
  else
    habits_.splice(habits_.begin(), habits_, found);
  if (habits_.size() > kMostHabits) habits_.pop_back();
  Habit& habit = habits_.front();
  if (!habit.graph && ++habit.calls >= kCallsBeforeGraph) habit.graph = capture(pointers);
  return habit.graph;
}

std::shared_ptr<CUgraphExec_st> Plan::capture(const std::vector<int64_t>& pointers) const {
  // On a stream of its own, since the default stream cannot be captured.
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  const std::shared_ptr<CUstream_st> stream_owner(stream, cudaStreamDestroy);
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "cudaStreamBeginCapture");
  issue(pointers, stream);
  cudaGraph_t graph;
  check(cudaStreamEndCapture(stream, &graph), "cudaStreamEndCapture");
  const std::shared_ptr<CUgraph_st> graph_owner(graph, cudaGraphDestroy);
  cudaGraphExec_t executable;
  check(cudaGraphInstantiate(&executable, graph), "cudaGraphInstantiate");
  return {executable, cudaGraphExecDestroy};
}

void Plan::issue(const std::vector<int64_t>& pointers, cudaStream_t stream) const {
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
