// A kernel, assembled and ready to run.
#pragma once

#include "warp.h"

namespace simulator {

// Carries out an instruction in the given lanes. Returns false if the warp must wait and try again.
using Action = std::function<bool(Warp&, Mask)>;

struct Instruction {
  enum Kind {
    kPerLane,
    kWholeWarp,  // waits until the warp's lanes have come together
    kBranch,
    kExit,
  };
  Kind kind = kPerLane;
  Action action;
  int guard = -1;  // the register of its predicate, if it has one
  bool guard_negated = false;
  int target = 0;  // of a branch
  string text;     // for error messages
};

struct Kernel {
  struct Parameter {
    u32 offset, size;
  };
  vector<Instruction> code;
  vector<Parameter> parameters;
  alignas(128) u8 arguments[32768];  // of the launch that is running
  u32 static_shared_bytes = 0;

  // Literals and special registers are kept in registers too, so every operand is a register's number.
  // Register 0 takes what "_" discards.
  int registers = 1;
  std::map<u64, int> literals;
  std::map<string, int> specials;  // "%tid.x" and the like
};

}  // namespace simulator
