#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "engine/device/device.h"

namespace freestep::cuda {

// What the CUDA device shares with the program that computes on it, such as torch. Thread-safe.
class Framework {
 public:
  virtual ~Framework() = default;

  // Runs `work` with the rank's GPU current. Every CUDA call goes through here, since on any other
  // thread it would make a context on GPU 0.
  virtual void OnDevice(absl::FunctionRef<void()> work) = 0;

  // The stream that this thread computes on. It is never destroyed.
  virtual cudaStream_t CurrentStream() = 0;

  // Memory for use on the current stream. On release, later work on that stream may reuse it.
  virtual Buffer Allocate(int64_t bytes) = 0;
  // Gives the GPU back the memory that Allocate keeps for reuse.
  virtual void ReleaseCache() = 0;

  // OnDevice for destructors. Those also run in forked children, which cannot use CUDA at all.
  void CleanUp(absl::FunctionRef<void()> work) noexcept {
    try {
      OnDevice(work);
    } catch (...) {  // NOLINT(bugprone-empty-catch)
    }
  }
};

}  // namespace freestep::cuda
