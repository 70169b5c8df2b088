#include "engine/device/cuda/cuda_device.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "engine/device/cuda/check.h"
#include "engine/device/cuda/cuda_stream.h"
#include "engine/device/host_memory.h"

namespace freestep::cuda {
namespace {

// A block has 32 KiB of loads in flight. At about 2 us a round trip, that takes 32 blocks to fill
// NVLink and 8 to fill PCIe; more would only hold multiprocessors that the model could use.
constexpr int kBlocksToPeers = 32;
constexpr int kBlocksToHost = 8;

// CUDA packs smaller allocations together, and would export the neighbours too.
constexpr int64_t kExportGranule = int64_t{2} << 20;

struct Exported {
  cudaIpcMemHandle_t handle;
  std::array<char, 32> bus_id;
};

int CurrentGpu() {
  int gpu = 0;
  Check(cudaGetDevice(&gpu), "start CUDA");
  return gpu;
}

std::string_view Environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

}  // namespace

// The framework's streams, kept in one order: whenever the model turns to another stream, that one
// waits for the last. The rest of the engine can then treat them as one.
class CudaDevice::ComputeStreams {
 public:
  explicit ComputeStreams(std::shared_ptr<Framework> framework)
      : framework_(std::move(framework)) {}

  CudaStream& Current() {
    cudaStream_t handle = framework_->CurrentStream();
    const std::lock_guard lock(mutex_);
    CudaStream& stream = streams_.try_emplace(handle, framework_, handle).first->second;
    Follow(stream);
    last_ = &stream;
    return stream;
  }

  // Orders `stream` behind all of the model's work so far.
  void CatchUp(CudaStream& stream) {
    const std::lock_guard lock(mutex_);
    Follow(stream);
  }

 private:
  void Follow(CudaStream& stream) {
    if (last_ != nullptr && last_ != &stream) stream.WaitFor(last_->Record());
  }

  std::shared_ptr<Framework> framework_;
  std::mutex mutex_;
  std::map<cudaStream_t, CudaStream> streams_;
  CudaStream* last_ = nullptr;
};

CudaDevice::CudaDevice(std::shared_ptr<Framework> framework)
    : framework_(std::move(framework)), compute_(std::make_shared<ComputeStreams>(framework_)) {
  compute_->Current().LoadKernels();
}

Stream& CudaDevice::compute() { return compute_->Current(); }

std::unique_ptr<Stream> CudaDevice::NewStream(Placement far_end) {
  return std::make_unique<CudaStream>(framework_,
                                      far_end == Placement::kHost ? kBlocksToHost : kBlocksToPeers);
}

void CudaDevice::Trace(const std::string& label, int64_t /*bytes*/,
                       absl::FunctionRef<void()> work) {
  nvtxRangePushA(label.c_str());
  const absl::Cleanup pop = [] { nvtxRangePop(); };
  work();
}

Buffer CudaDevice::Allocate(int64_t bytes) {
  CudaStream* origin = &compute_->Current();
  Buffer memory = framework_->Allocate(std::max<int64_t>(bytes, 1));
  std::byte* data = memory.get();
  // The framework reuses it on the stream that it came from, which the model may have left.
  return {data, [framework = framework_, streams = compute_, origin,
                 memory = std::move(memory)](std::byte*) mutable {
            framework->CleanUp([&] { streams->CatchUp(*origin); });
            memory = nullptr;
          }};
}

int64_t CudaDevice::FreeBytes() {
  size_t free = 0;
  size_t total = 0;
  framework_->ReleaseCache();
  framework_->OnDevice([&] { Check(cudaMemGetInfo(&free, &total), "ask for the GPU's memory"); });
  return static_cast<int64_t>(free);
}

Buffer CudaDevice::Own(void* memory, std::function<void()> release) {
  return {static_cast<std::byte*>(memory),
          [framework = framework_, release = std::move(release)](std::byte*) {
            framework->CleanUp([&] {
              cudaDeviceSynchronize();
              release();
            });
          }};
}

Buffer CudaDevice::AllocateApart(int64_t bytes) {
  bytes = (std::max<int64_t>(bytes, 1) + kExportGranule - 1) / kExportGranule * kExportGranule;
  const int64_t free = FreeBytes();
  void* data = nullptr;
  framework_->OnDevice([&] {
    const cudaError_t status = cudaMalloc(&data, bytes);
    if (status == cudaSuccess) return;
    throw Error("cannot allocate ", MiB(bytes), " on GPU ", CurrentGpu(), ", which has ", MiB(free),
                " free: ", Describe(status),
                R"(. Use more GPUs, offload_param, or "placement": "host".)");
  });
  Buffer memory = Own(data, [data] { cudaFree(data); });
  compute().Zero({{memory.get(), bytes}});
  compute().Synchronize();
  return memory;
}

std::string CudaDevice::Export(std::byte* memory) {
  Exported exported{};
  framework_->OnDevice([&] {
    Check(cudaIpcGetMemHandle(&exported.handle, memory), "export GPU memory");
    Check(cudaDeviceGetPCIBusId(exported.bus_id.data(), exported.bus_id.size(), CurrentGpu()),
          "identify the GPU");
  });
  return {reinterpret_cast<const char*>(&exported), sizeof exported};
}

Buffer CudaDevice::Import(const std::string& exported) {
  Exported peer{};
  std::memcpy(&peer, exported.data(), std::min(exported.size(), sizeof peer));
  void* data = nullptr;
  framework_->OnDevice([&] {
    const int gpu = CurrentGpu();
    int other = gpu;
    int reachable = 1;
    // A launcher may have hidden the other GPU from this process. Then only a trial can tell.
    if (cudaDeviceGetByPCIBusId(&other, peer.bus_id.data()) != cudaSuccess) {
      cudaGetLastError();
    } else if (other != gpu) {
      Check(cudaDeviceCanAccessPeer(&reachable, gpu, other), "ask about peer access");
    }
    if (reachable == 0) throw Error("GPU ", gpu, " has no peer access to GPU ", other);
    Check(cudaIpcOpenMemHandle(&data, peer.handle, cudaIpcMemLazyEnablePeerAccess),
          "map another rank's GPU memory");
  });
  return Own(data, [data] { cudaIpcCloseMemHandle(data); });
}

void CudaDevice::CheckPeerAccessIsAdvisable() {
  if (const std::string_view off = Environment("NCCL_P2P_DISABLE"); !off.empty() && off != "0") {
    throw Error("NCCL_P2P_DISABLE is set");
  }
  if (const std::string_view level = Environment("NCCL_P2P_LEVEL");
      level == "LOC" || level == "0") {
    throw Error("NCCL_P2P_LEVEL rules out peer access");
  }
  cudaDeviceProp gpu{};
  int driver = 0;
  framework_->OnDevice([&] {
    Check(cudaGetDeviceProperties(&gpu, CurrentGpu()), "identify the GPU");
    Check(cudaDriverGetVersion(&driver), "identify the driver");
  });
  // 550, the first driver series that admits it, is the one for CUDA 12.4.
  if (std::strstr(gpu.name, "RTX 40") != nullptr && driver < 12040) {
    throw Error("drivers before 550 claim peer access that the ", gpu.name, " does not have");
  }
}

Buffer CudaDevice::Pin(Buffer host, int64_t bytes) {
  Buffer pinned;
  framework_->OnDevice([&] {
    const cudaError_t status = cudaHostRegister(host.get(), bytes, cudaHostRegisterMapped);
    if (status != cudaSuccess) {
      throw Error("cannot lock ", MiB(bytes), " of host memory: ", Describe(status),
                  ". The host has ", MiB(AvailableHostBytes()), " available, and ulimit -l is ",
                  LockableHostMemory(), ". In Docker, pass --ulimit memlock=-1.");
    }
    pinned = Own(host.get(), [host] { cudaHostUnregister(host.get()); });
    // Under WSL, the GPU's address for it is not the host's.
    void* mapped = nullptr;
    Check(cudaHostGetDevicePointer(&mapped, host.get(), 0), "map host memory for the GPU");
    pinned = Buffer(pinned, static_cast<std::byte*>(mapped));
  });
  return pinned;
}

}  // namespace freestep::cuda
