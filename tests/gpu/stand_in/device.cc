// Takes the place of plugin/torch_gpu.cc.
#include "tests/gpu/stand_in/device.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "plugin/torch_gpu.h"
#include "tests/cuda/fake_machine.h"

namespace freestep {
namespace stand_in {
namespace {

thread_local c10::DeviceIndex current = 0;

class Guard : public c10::impl::NoOpDeviceGuardImpl<kType> {
 public:
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current, device.index())};
  }
  c10::Device getDevice() const override { return {kType, current}; }
  void setDevice(c10::Device device) const override { current = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current = device.index(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

class CachingAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, c10::Device(kType, current)};
    auto* buffer =
        new Buffer(fake::Gpu::Current().AllocateCached(static_cast<int64_t>(bytes), nullptr));
    const auto release = [](void* held) { delete static_cast<Buffer*>(held); };
    return {buffer->get(), buffer, release, c10::Device(kType, current)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    fake::Gpu::Current().Finish(nullptr);
    default_copy_data(to, from, bytes);
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  bool isPinnedPtr(const void* /*data*/) const override { return false; }
};

class Framework : public cuda::Framework {
 public:
  void OnDevice(absl::FunctionRef<void()> work) override {
    ++fake::Gpu::made_current;
    const absl::Cleanup restore = [] { --fake::Gpu::made_current; };
    work();
  }
  cudaStream_t CurrentStream() override { return nullptr; }
  Buffer Allocate(int64_t bytes) override {
    return fake::Gpu::Current().AllocateCached(bytes, nullptr);
  }
  void ReleaseCache() override {}
};

const bool kRegistered = [] {
  c10::impl::DeviceGuardImplRegistrar(kType, new Guard);  // NOLINT(bugprone-unused-raii)
  c10::SetAllocator(kType, &Allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace

c10::Allocator& Allocator() {
  static auto* const allocator = new CachingAllocator;
  return *allocator;
}

}  // namespace stand_in

c10::DeviceType GpuType() { return stand_in::kType; }

std::shared_ptr<cuda::Framework> TorchFramework(c10::DeviceIndex /*gpu*/) {
  if (const char* mebibytes = std::getenv("STAND_IN_MIB")) {  // NOLINT(concurrency-mt-unsafe)
    fake::Gpu::Current().machine().hardware.gpu_bytes = std::stoll(mebibytes) << 20;
  }
  return std::make_shared<stand_in::Framework>();
}

}  // namespace freestep
