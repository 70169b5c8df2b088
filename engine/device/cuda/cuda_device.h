#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "engine/device/accelerator.h"
#include "engine/device/cuda/framework.h"

namespace freestep::cuda {

// One rank's GPU. The model computes on the framework's current stream, and buffers come from the
// framework's allocator, so that activations can reuse them. Thread-safe.
class CudaDevice : public Accelerator {
 public:
  explicit CudaDevice(std::shared_ptr<Framework> framework);

  Stream& compute() override;
  std::unique_ptr<Stream> NewStream(Placement far_end) override;
  int64_t backlog_bytes() const override { return int64_t{256} << 20; }
  void Trace(const std::string& label, int64_t bytes, absl::FunctionRef<void()> work) override;
  Buffer Allocate(int64_t bytes) override;
  // The framework empties its cache itself when it runs short.
  void Trim(int64_t /*keep_bytes*/) override {}

  int64_t FreeBytes() override;
  Buffer AllocateApart(int64_t bytes) override;
  std::string Export(std::byte* memory) override;
  Buffer Import(const std::string& exported) override;
  void CheckPeerAccessIsAdvisable() override;
  Buffer Pin(Buffer host, int64_t bytes) override;

 private:
  class ComputeStreams;

  // Calls `release` once the last copy of the result has gone and the GPU is idle.
  Buffer Own(void* memory, std::function<void()> release);

  std::shared_ptr<Framework> framework_;
  std::shared_ptr<ComputeStreams> compute_;
};

}  // namespace freestep::cuda
