// The Python module. It takes pointers and a stream, so it builds without PyTorch.
#include <cuda_runtime.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "driver.h"
#include "native_kernels.h"
#include "plan.h"

namespace py = pybind11;
using namespace bbkernels;

PYBIND11_MODULE(_C, module) {
  module.def("driver_problem", driver_problem);
  module.def("load_kernel", load_kernel);
  module.def(
      "argument_names", [](const std::string& kernel) { return find_native_kernel(kernel).argument_names; },
      py::arg("kernel"), "The names of a native kernel's arguments, in the order that Plan.add_native takes them.");
  module.attr("cuda_version") = CUDART_VERSION;
  py::class_<Plan>(module, "Plan", py::module_local())  // another build of this module may be loaded too
      .def(py::init<int>())
      .def("add_compiled", &Plan::add_compiled)
      .def("add_native", &Plan::add_native)
      .def("run", &Plan::run, py::call_guard<py::gil_scoped_release>());
}
