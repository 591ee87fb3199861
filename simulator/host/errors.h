// Turns the simulator's exceptions into CUDA's error codes.
#pragma once

#include <cuda.h>

#include "../machine/base.h"

namespace simulator {

// What cuGetErrorString and cudaGetErrorString say of any code.
inline thread_local string last_error;

template <class Work>
CUresult reporting_errors(const string& subject, Work work) {
  try {
    work();
    return CUDA_SUCCESS;
  } catch (const std::exception& error) {
    last_error = subject + ": " + error.what();
    return CUDA_ERROR_LAUNCH_FAILED;
  }
}

}  // namespace simulator
