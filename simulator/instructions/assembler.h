// Turns one entry of a PTX module into a Kernel. What it does not know, it refuses by name.
#pragma once

#include <memory>

#include "../machine/kernel.h"

namespace simulator {

std::unique_ptr<Kernel> assemble(const string& module, const string& entry);

}  // namespace simulator
