// The part of libcudart that freestep calls, and its kernels, on the fake machine.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstring>
#include <string>

#include "absl/strings/str_cat.h"
#include "engine/device/cuda/kernel_bodies.h"
#include "tests/cuda/fake_machine.h"

using freestep::SharedMemory;
using freestep::fake::Gpu;
using freestep::fake::PeerAccess;

namespace freestep::cuda {
namespace {

using Launcher = void (*)(cudaStream_t stream, const void* self, int blocks, const void* argument);

template <Kernel kKernel, int kCapacity>
void LaunchOnFake(cudaStream_t stream, const void* self, int blocks, const void* argument) {
  const auto& table = *static_cast<const Table<kCapacity>*>(argument);
  static_assert(sizeof table <= (kCapacity == kShortTable ? 4096 : 32'764));
  std::vector<Access> accesses;
  for (int index = 0; index < table.size; ++index) {
    const Entry& entry = table.entries[index];
    accesses.push_back(Writes(entry.to, entry.bytes));
    const int64_t read =
        kKernel == Kernel::kAdd ? entry.bytes / 4 * SizeOf(entry.dtype) : entry.bytes;
    if (entry.from != nullptr) accesses.push_back(Reads(entry.from, read));
  }
  Gpu::Current().Launch(stream, self, accesses, [table, blocks] {
    for (int block = blocks - 1; block >= 0; --block) {
      for (int thread = 0; thread < kThreads; ++thread) {
        RunThread<kKernel>(table, block, blocks, thread);
      }
    }
  });
}

}  // namespace

template <Kernel kKernel, int kCapacity>
const void* KernelAddress() {
  static const Launcher launcher = LaunchOnFake<kKernel, kCapacity>;
  return static_cast<const void*>(&launcher);
}

template const void* KernelAddress<Kernel::kGather, kShortTable>();
template const void* KernelAddress<Kernel::kGather, kLongTable>();
template const void* KernelAddress<Kernel::kAdd, kShortTable>();
template const void* KernelAddress<Kernel::kAdd, kLongTable>();

}  // namespace freestep::cuda

namespace {

// Runs one call. It has succeeded unless it returns something.
template <class Body>
cudaError_t Call(Body body) {
  Gpu& gpu = Gpu::Current();
  const auto lock = gpu.Enter();
  if constexpr (std::is_void_v<decltype(body(gpu))>) {
    body(gpu);
    return cudaSuccess;
  } else {
    return body(gpu);
  }
}

Gpu::Event& AsEvent(cudaEvent_t event) { return *reinterpret_cast<Gpu::Event*>(event); }

}  // namespace

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "refused by the fake";
}

cudaError_t cudaSetDevice(int /*device*/) {
  Gpu::made_current = 1;
  return cudaSuccess;
}

// A process uses only one, whichever it asks for.
cudaError_t cudaGetDeviceCount(int* count) {
  *count = 2;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  return Call([&](Gpu& gpu) { *device = gpu.index(); });
}

cudaError_t cudaDriverGetVersion(int* version) {
  return Call([&](Gpu& gpu) { *version = gpu.machine().hardware.driver; });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  return Call([&](Gpu& gpu) {
    *properties = {};
    gpu.machine().hardware.name.copy(properties->name, sizeof properties->name - 1);
  });
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  return Call([&](Gpu&) { id[std::to_string(device).copy(id, length - 1)] = '\0'; });
}

cudaError_t cudaDeviceGetByPCIBusId(int* device, const char* id) {
  return Call([&](Gpu& gpu) {
    if (gpu.machine().hardware.peer_access == PeerAccess::kRefusedAndHidden) {
      return cudaErrorInvalidDevice;
    }
    *device = std::stoi(id);
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return Call([&](Gpu& gpu) {
    const bool refused = gpu.machine().hardware.peer_access == PeerAccess::kRefused;
    *can = device != peer && !refused ? 1 : 0;
  });
}

cudaError_t cudaDeviceSynchronize() {
  return Call([](Gpu& gpu) { gpu.Synchronize(); });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return Call([&](Gpu&) { *least = 0, *greatest = -5; });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return Call([&](Gpu& gpu) {
    if (flags != cudaStreamNonBlocking) gpu.Fault("a stream would take turns with the default one");
    *stream = reinterpret_cast<cudaStream_t>(gpu.NewStream());
  });
}

// Its work still runs.
cudaError_t cudaStreamDestroy(cudaStream_t /*stream*/) {
  return Call([](Gpu&) {});
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return Call([&](Gpu& gpu) { gpu.WaitFor(stream, AsEvent(event)); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return Call([&](Gpu&) { *event = reinterpret_cast<cudaEvent_t>(new Gpu::Event); });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return Call([&](Gpu&) { delete &AsEvent(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return Call([&](Gpu& gpu) { gpu.Record(AsEvent(event), stream); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return Call([&](Gpu& gpu) { return gpu.Done(AsEvent(event)) ? cudaSuccess : cudaErrorNotReady; });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return Call([&](Gpu& gpu) { gpu.Synchronize(AsEvent(event)); });
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t /*shared_bytes*/, cudaStream_t stream) {
  return Call([&](Gpu&) {
    if (grid.x == 0 || block.x != freestep::cuda::kThreads) return cudaErrorInvalidConfiguration;
    const auto launcher = *static_cast<const freestep::cuda::Launcher*>(kernel);
    launcher(stream, kernel, static_cast<int>(grid.x), arguments[0]);
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return Call([&](Gpu& gpu) {
    gpu.Copy(stream, {static_cast<const std::byte*>(from), static_cast<std::byte*>(to),
                      static_cast<int64_t>(bytes)});
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return Call([&](Gpu& gpu) {
    *total = gpu.machine().hardware.gpu_bytes;
    *free = *total - gpu.allocated_bytes();
  });
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  return Call([&](Gpu& gpu) {
    *data = gpu.Allocate(static_cast<int64_t>(bytes));
    return *data != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
  });
}

cudaError_t cudaFree(void* data) {
  return Call([&](Gpu& gpu) { gpu.Free(data); });
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* data) {
  return Call([&](Gpu& gpu) { gpu.Export(data).Encode().copy(handle->reserved, sizeof *handle); });
}

cudaError_t cudaIpcOpenMemHandle(void** data, cudaIpcMemHandle_t handle, unsigned flags) {
  return Call([&](Gpu& gpu) {
    if (flags != cudaIpcMemLazyEnablePeerAccess) return cudaErrorInvalidValue;
    *data = gpu.Import(SharedMemory::Handle::Decode({handle.reserved, sizeof handle}));
    return *data != nullptr ? cudaSuccess : cudaErrorPeerAccessUnsupported;
  });
}

cudaError_t cudaIpcCloseMemHandle(void* data) {
  return Call([&](Gpu& gpu) { gpu.Unmap(data); });
}

cudaError_t cudaHostRegister(void* host, size_t bytes, unsigned flags) {
  return Call([&](Gpu& gpu) {
    if ((flags & cudaHostRegisterMapped) == 0) return cudaErrorInvalidValue;
    return gpu.Pin(host, static_cast<int64_t>(bytes)) ? cudaSuccess : cudaErrorMemoryAllocation;
  });
}

cudaError_t cudaHostGetDevicePointer(void** mapped, void* host, unsigned /*flags*/) {
  return Call([&](Gpu& gpu) { *mapped = gpu.Pinned(host); });
}

cudaError_t cudaHostUnregister(void* host) {
  return Call([&](Gpu& gpu) { gpu.Unpin(host); });
}
