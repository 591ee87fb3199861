// The simulator's controls, as the Python module `_machine`. Launches come through the CUDA API instead.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "../machine/global_memory.h"
#include "device.h"

namespace py = pybind11;
using namespace py::literals;
using namespace simulator;

namespace {

py::list take_finished_launches() {
  py::list launches;
  for (const auto& [entry, counted] : std::exchange(device.finished, {})) {
    const py::dict counts("instructions"_a = counted.instructions, "flops"_a = counted.flops,
                          "shared_bytes"_a = counted.shared_bytes, "l2_bytes"_a = counted.l2_bytes,
                          "dram_bytes"_a = counted.dram_bytes);
    launches.append(py::make_tuple(entry, counts));
  }
  return launches;
}

}  // namespace

PYBIND11_MODULE(_machine, module) {
  module.def("seed", seed_scheduler);
  module.def("set_driver_version", [](int version) { device.driver_version = version; });
  module.def("set_shared_memory", [](u32 bytes) { device.shared_memory = bytes; });
  module.def("set_registers", [](const string& entry, int count) { device.registers[entry] = count; });
  module.def("allow", [](const vector<std::pair<u64, u64>>& allocations) { global_memory.allow(allocations); });
  module.def("take_finished_launches", take_finished_launches);
}
