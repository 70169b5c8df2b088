#pragma once

#include <cstdint>

#include "engine/device/cuda/check.h"
#include "engine/device/cuda/framework.h"

namespace freestep::cuda {

// The framework of a program without torch that uses one GPU: the default stream, and no cache.
class Standalone : public Framework {
 public:
  explicit Standalone(int gpu) : gpu_(gpu) {}

  void OnDevice(absl::FunctionRef<void()> work) override {
    Check(cudaSetDevice(gpu_), "start CUDA");
    work();
  }

  cudaStream_t CurrentStream() override { return nullptr; }

  Buffer Allocate(int64_t bytes) override {
    void* data = nullptr;
    OnDevice([&] { Check(cudaMalloc(&data, bytes), "allocate GPU memory"); });
    return {static_cast<std::byte*>(data), cudaFree};
  }

  void ReleaseCache() override {}

 private:
  int gpu_;
};

}  // namespace freestep::cuda
