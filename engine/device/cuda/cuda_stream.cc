#include "engine/device/cuda/cuda_stream.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <utility>

#include "engine/device/cuda/check.h"

namespace freestep::cuda {
namespace {

// Recorded when it is made and never again, since a wait for an unrecorded event waits for nothing.
class CudaEvent : public Event {
 public:
  CudaEvent(std::shared_ptr<Framework> framework, cudaStream_t stream)
      : framework_(std::move(framework)) {
    framework_->OnDevice([&] {
      Check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create a CUDA event");
      Check(cudaEventRecord(event_, stream), "record a CUDA event");
    });
  }

  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  // CUDA keeps it for the streams that still wait for it.
  ~CudaEvent() override {
    framework_->CleanUp([this] { cudaEventDestroy(event_); });
  }

  bool Done() override {
    cudaError_t status = cudaSuccess;
    framework_->OnDevice([&] { status = cudaEventQuery(event_); });
    return status != cudaErrorNotReady;
  }

  void Wait() override {
    framework_->OnDevice([this] { Check(cudaEventSynchronize(event_), "finish work on the GPU"); });
  }

  cudaEvent_t handle() const { return event_; }

 private:
  std::shared_ptr<Framework> framework_;
  cudaEvent_t event_ = nullptr;
};

}  // namespace

CudaStream::CudaStream(std::shared_ptr<Framework> framework, cudaStream_t stream)
    : framework_(std::move(framework)),
      stream_(stream),
      most_blocks_(std::numeric_limits<int>::max()),
      owned_(false) {}

CudaStream::CudaStream(std::shared_ptr<Framework> framework, int blocks)
    : framework_(std::move(framework)), most_blocks_(blocks), owned_(true) {
  framework_->OnDevice([this] {
    int lowest = 0;
    int highest = 0;
    Check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "start CUDA");
    Check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest),
          "create a CUDA stream");
  });
}

CudaStream::~CudaStream() {
  if (owned_) framework_->CleanUp([this] { cudaStreamDestroy(stream_); });
}

template <Kernel kKernel, int kCapacity>
void CudaStream::Launch(const Entry* entries, int count) {
  Table<kCapacity> table{.size = count, .tiles = 0, .entries = {}};
  for (int index = 0; index < count; ++index) {
    table.entries[index] = entries[index];
    table.entries[index].first_tile = table.tiles;
    table.tiles += static_cast<int32_t>((entries[index].bytes + kTileBytes - 1) / kTileBytes);
  }
  void* argument = &table;
  const dim3 blocks(std::clamp(table.tiles, 1, most_blocks_));
  framework_->OnDevice([&] {
    const cudaError_t status = cudaLaunchKernel(KernelAddress<kKernel, kCapacity>(), blocks,
                                                dim3(kThreads), &argument, 0, stream_);
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
      throw Error("this build has no kernels for this GPU: ", Describe(status),
                  ". Install freestep again with the GPU's architecture in TORCH_CUDA_ARCH_LIST.");
    }
    Check(status, "launch a kernel");
  });
}

template <Kernel kKernel, class Op, class ToEntry>
void CudaStream::LaunchAll(const std::vector<Op>& ops, ToEntry to_entry) {
  auto entries = ops | std::views::transform(to_entry) | std::ranges::to<std::vector>();
  std::erase_if(entries, [](const Entry& entry) { return entry.bytes == 0; });
  for (int64_t first = 0; first < std::ssize(entries); first += kLongTable) {
    const auto count = static_cast<int>(std::min<int64_t>(std::ssize(entries) - first, kLongTable));
    if (count <= kShortTable) {
      Launch<kKernel, kShortTable>(&entries[first], count);
    } else {
      Launch<kKernel, kLongTable>(&entries[first], count);
    }
  }
}

void CudaStream::Copy(std::vector<CopyOp> ops) {
  if (ops.size() != 1) {
    LaunchAll<Kernel::kGather>(
        ops, [](const CopyOp& op) { return Entry{op.from, op.to, op.bytes, 0, 0, {}}; });
  } else if (const CopyOp& op = ops[0]; op.bytes > 0) {
    framework_->OnDevice([&] {
      Check(cudaMemcpyAsync(op.to, op.from, op.bytes, cudaMemcpyDefault, stream_), "start a copy");
    });
  }
}

void CudaStream::Add(std::vector<AddOp> ops) {
  LaunchAll<Kernel::kAdd>(ops, [](const AddOp& op) {
    auto* to = reinterpret_cast<std::byte*>(op.to);
    return Entry{op.from, to, op.count * SizeOf(DType::kFloat32), 0, op.scale, op.dtype};
  });
}

void CudaStream::Zero(std::vector<ZeroOp> ops) {
  LaunchAll<Kernel::kGather>(
      ops, [](const ZeroOp& op) { return Entry{nullptr, op.to, op.bytes, 0, 0, {}}; });
}

std::shared_ptr<Event> CudaStream::Record() {
  return std::make_shared<CudaEvent>(framework_, stream_);
}

void CudaStream::WaitFor(std::shared_ptr<Event> event) {
  cudaEvent_t handle = dynamic_cast<const CudaEvent&>(*event).handle();
  framework_->OnDevice(
      [&] { Check(cudaStreamWaitEvent(stream_, handle, 0), "order two streams"); });
}

void CudaStream::LoadKernels() {
  Launch<Kernel::kGather, kShortTable>(nullptr, 0);
  Launch<Kernel::kGather, kLongTable>(nullptr, 0);
  Launch<Kernel::kAdd, kShortTable>(nullptr, 0);
  Launch<Kernel::kAdd, kLongTable>(nullptr, 0);
}

}  // namespace freestep::cuda
