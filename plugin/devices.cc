#include "plugin/devices.h"

#include <ATen/record_function.h>

#include <string>

#include "engine/device/host_device.h"
#include "engine/error.h"
#include "plugin/watch.h"

#ifdef FREESTEP_WITH_CUDA
#include "engine/device/cuda/cuda_device.h"
#include "engine/transport/collective/nccl_backend.h"
#include "plugin/torch_gpu.h"
#endif

namespace freestep {
namespace {

template <class Base>
class Profiled : public Base {
 public:
  using Base::Base;

  void Trace(const std::string& label, int64_t bytes, absl::FunctionRef<void()> work) override {
    RECORD_USER_SCOPE(label);
    if (const auto dog = CurrentWatchdog()) dog->recorder().NoteTransfer(label, bytes);
    Base::Trace(label, bytes, work);
  }
};

}  // namespace

std::vector<c10::DeviceType> SupportedDevices() {
#ifdef FREESTEP_WITH_CUDA
  return {c10::kCPU, GpuType()};
#else
  return {c10::kCPU};
#endif
}

std::unique_ptr<Device> MakeDevice(c10::Device device, Scheduler& scheduler) {
#ifdef FREESTEP_WITH_CUDA
  if (device.type() == GpuType()) {
    return std::make_unique<Profiled<cuda::CudaDevice>>(TorchFramework(device.index()));
  }
#endif
  TORCH_CHECK(device.is_cpu(), "freestep: this build cannot run on ", device);
  return std::make_unique<Profiled<HostDevice>>(scheduler);
}

std::shared_ptr<collective::Backend> MakeNcclBackend([[maybe_unused]] c10::Device device,
                                                     [[maybe_unused]] int rank,
                                                     [[maybe_unused]] int world) {
#ifdef FREESTEP_WITH_NCCL
  return collective::MakeNcclBackend(TorchFramework(device.index()), rank, world);
#else
  throw Error(
      "this job needs NCCL, but freestep was built without it. Install it again with NCCL_HOME set "
      "to the NCCL that torch uses.");
#endif
}

}  // namespace freestep
