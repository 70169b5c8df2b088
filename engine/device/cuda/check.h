#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "engine/error.h"

namespace freestep::cuda {

// Also clears the runtime's last error, which a later, unrelated check could otherwise pick up.
inline std::string Describe(cudaError_t status) {
  cudaGetLastError();
  if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
  return absl::StrCat("there is no NVIDIA driver for CUDA ", CUDART_VERSION / 1000,
                      ", with which freestep was built");
}

// `action` completes "cannot ...".
inline void Check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) throw Error("cannot ", action, ": ", Describe(status));
}

}  // namespace freestep::cuda
