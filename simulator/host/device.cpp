#include "device.h"

#include "../instructions/assembler.h"

namespace simulator {

Kernel& Function::kernel() {
  if (!kernel_) kernel_ = assemble(*module_, entry_);
  return *kernel_;
}

void Function::allow_dynamic_shared(u32 bytes) {
  require(bytes + kernel().static_shared_bytes <= device.shared_memory,
          "asks for more shared memory than the chip has");
  most_dynamic_shared_ = bytes;
}

void Function::launch(LaunchShape shape, void** arguments) {
  const auto [x, y, z] = shape.grid;
  require(x > 0 && y > 0 && z > 0, "the grid is empty");
  require(x <= 0x7FFFFFFF && y <= 65535 && z <= 65535, "the grid is too large");
  require(shape.threads > 0 && shape.threads <= 1024, "a block has no threads, or too many");
  require(shape.dynamic_shared_bytes <= most_dynamic_shared_, "uses more shared memory than it has asked for");
  Kernel& code = kernel();
  for (size_t i = 0; i < code.parameters.size(); ++i)
    std::memcpy(code.arguments + code.parameters[i].offset, arguments[i], code.parameters[i].size);
  shape.registers_at_entry = device.registers[entry_];
  run(code, shape);
  device.finished.push_back({entry_, counters});
}

}  // namespace simulator
