#include "bench/collectives/gpu.h"

#include "engine/error.h"

#ifdef FREESTEP_WITH_NCCL
#include <nccl.h>

#include <array>

#include "engine/device/cuda/cuda_device.h"
#include "engine/device/cuda/standalone.h"
#include "engine/transport/collective/nccl_backend.h"

namespace freestep::bench {
namespace {

void Check(ncclResult_t result) {
  if (result != ncclSuccess) throw Error("NCCL failed: ", ncclGetErrorString(result));
}

// On the default stream, which is the device's compute stream.
class RawNccl : public Raw {
 public:
  RawNccl(Job& job, Device& device) : Raw("nccl", device, job.world()) {
    ncclUniqueId id{};
    if (job.rank() == 0) Check(ncclGetUniqueId(&id));
    job.Exchange(std::string(id.internal, sizeof id))[0].copy(id.internal, sizeof id);
    Check(ncclCommInitRank(&comm_, job.world(), id, job.rank()));
  }
  ~RawNccl() override {
    std::uncaught_exceptions() == 0 ? ncclCommDestroy(comm_) : ncclCommAbort(comm_);
  }

 private:
  void Call(const Workload& workload, std::byte* own, std::byte* whole, int64_t count) override {
    const ncclDataType_t type =
        std::array{ncclFloat32, ncclBfloat16, ncclFloat16}.at(static_cast<int>(workload.dtype));
    Check(workload.operation == Operation::kAllGather
              ? ncclAllGather(own, whole, count, type, comm_, nullptr)
              : ncclReduceScatter(whole, own, count, type, ncclSum, comm_, nullptr));
  }

  ncclComm_t comm_ = nullptr;
};

class CudaGpu : public Gpu {
 public:
  explicit CudaGpu(int index)
      : index_(index), framework_(std::make_shared<cuda::Standalone>(index)), device_(framework_) {}

  std::string name() const override {
    cudaDeviceProp properties{};
    cuda::Check(cudaGetDeviceProperties(&properties, index_), "identify the GPU");
    return properties.name;
  }
  Device& device() override { return device_; }
  std::shared_ptr<collective::Backend> NewNcclBackend(const Job& job) override {
    return collective::MakeNcclBackend(framework_, job.rank(), job.world());
  }
  std::unique_ptr<Contender> NewRawNccl(Job& job) override {
    return std::make_unique<RawNccl>(job, device_);
  }

 private:
  int index_;
  std::shared_ptr<cuda::Framework> framework_;
  cuda::CudaDevice device_;
};

}  // namespace

int CountGpus() {
  int gpus = 0;
  return cudaGetDeviceCount(&gpus) == cudaSuccess ? gpus : 0;
}

std::unique_ptr<Gpu> Gpu::Open(int index) { return std::make_unique<CudaGpu>(index); }

}  // namespace freestep::bench
#else
namespace freestep::bench {

int CountGpus() { return 0; }

std::unique_ptr<Gpu> Gpu::Open(int /*index*/) {
  throw Error("this was built without CUDA or NCCL");
}

}  // namespace freestep::bench
#endif
