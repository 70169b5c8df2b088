#include "plugin/torch_gpu.h"

#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

namespace freestep {
namespace {

class Torch : public cuda::Framework {
 public:
  explicit Torch(c10::DeviceIndex gpu) : gpu_(gpu) {
    at::globalContext().lazyInitDevice(c10::kCUDA);
  }

  // On its way out, torch's guard makes no context on a GPU that has none.
  void OnDevice(absl::FunctionRef<void()> work) override {
    const c10::cuda::CUDAGuard guard(gpu_);
    work();
  }

  cudaStream_t CurrentStream() override { return c10::cuda::getCurrentCUDAStream(gpu_).stream(); }

  Buffer Allocate(int64_t bytes) override {
    const c10::cuda::CUDAGuard guard(gpu_);
    const auto memory =
        std::make_shared<c10::DataPtr>(c10::cuda::CUDACachingAllocator::get()->allocate(bytes));
    return {memory, static_cast<std::byte*>(memory->get())};
  }

  void ReleaseCache() override {
    OnDevice([] { c10::cuda::CUDACachingAllocator::emptyCache(); });
  }

 private:
  c10::DeviceIndex gpu_;
};

}  // namespace

c10::DeviceType GpuType() { return c10::kCUDA; }

std::shared_ptr<cuda::Framework> TorchFramework(c10::DeviceIndex gpu) {
  return std::make_shared<Torch>(gpu);
}

}  // namespace freestep
