#include "native_kernels.h"

#include <map>
#include <stdexcept>
#include <utility>

namespace bbkernels {
namespace {

// Made on first use, since another file's Registration may be constructed before this file's globals.
std::map<std::string, NativeKernel>& table() {
  static std::map<std::string, NativeKernel> kernels;
  return kernels;
}

}  // namespace

Registration::Registration(const std::string& name, NativeKernel kernel) {
  if (table().count(name)) throw std::logic_error("Two kernels are registered as " + name + "; rename one");
  table().emplace(name, std::move(kernel));
}

const NativeKernel& find_native_kernel(const std::string& name) {
  const auto found = table().find(name);
  if (found != table().end()) return found->second;
  std::string known;
  for (const auto& [known_name, kernel] : table()) {
    if (!known.empty()) known += ", ";
    known += known_name;
  }
  throw std::invalid_argument("The extension has no kernel '" + name + "', only " + known +
                              "; if the name is right, reinstall bbkernels");
}

}  // namespace bbkernels
