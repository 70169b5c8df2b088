#include "engine/transport/collective/nccl_backend.h"

#include <nccl.h>

#include <bit>
#include <chrono>
#include <mutex>
#include <thread>
#include <utility>

#include "engine/device/cuda/cuda_stream.h"
#include "engine/error.h"

namespace freestep::collective {
namespace {

cudaStream_t HandleOf(Stream& stream) { return dynamic_cast<cuda::CudaStream&>(stream).handle(); }

// False while it is in progress.
bool Succeeded(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return result == ncclSuccess;
  throw Error("NCCL failed: ", ncclGetErrorString(result), ". ", ncclGetLastError(nullptr));
}

class NcclBackend : public Backend {
 public:
  NcclBackend(std::shared_ptr<cuda::Framework> framework, int rank, int world)
      : framework_(std::move(framework)),
        rank_(rank),
        world_(world),
        halvings_(std::countr_zero(std::bit_ceil(static_cast<unsigned>(world)))) {}

  // Unlike ncclCommDestroy, it waits for no other rank.
  ~NcclBackend() override { NcclBackend::Abort(); }

  std::string name() const override { return "NCCL"; }

  void Connect(Exchange exchange, Check check) override {
    ncclUniqueId id{};
    if (rank_ == 0) framework_->OnDevice([&] { Succeeded(ncclGetUniqueId(&id)); });
    exchange({id.internal, rank_ == 0 ? sizeof id : 0})[0].copy(id.internal, sizeof id);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    Call(check, [&] { return ncclCommInitRankConfig(&comm_, world_, id, rank_, &config); });
    // A power of two, so it rounds nothing, and an fp16 sum overflows only if a term has.
    auto half = static_cast<uint16_t>((15 - halvings_) << 10);
    Call(check, [&] {
      return ncclRedOpCreatePreMulSum(&scaled_sum_, &half, ncclFloat16, ncclScalarHostImmediate,
                                      comm_);
    });
  }

  std::optional<float> SumFactor(DType dtype) const override {
    return dtype == DType::kFloat16 ? 1 / static_cast<float>(1 << halvings_) : 1;
  }

  void AllGather(Stream& stream, const std::byte* own, std::byte* all, int64_t bytes,
                 Check check) override {
    Call(check, [&] { return ncclAllGather(own, all, bytes, ncclUint8, comm_, HandleOf(stream)); });
  }

  void ReduceScatter(Stream& stream, const std::byte* all, std::byte* own, int64_t count,
                     DType dtype, Check check) override {
    const bool half = dtype == DType::kFloat16;
    const ncclDataType_t type =
        half ? ncclFloat16 : (dtype == DType::kBFloat16 ? ncclBfloat16 : ncclFloat32);
    Call(check, [&] {
      return ncclReduceScatter(all, own, count, type, half ? scaled_sum_ : ncclSum, comm_,
                               HandleOf(stream));
    });
  }

  void AllToAll(Stream& stream, Parcels sent, Parcels received, Check check) override {
    Call(check, [&] {
      // The end of the group reports the first error in it.
      Succeeded(ncclGroupStart());
      for (int peer = 0; peer < world_; ++peer) {
        if (const int64_t bytes = sent.bytes[peer]; bytes > 0) {
          ncclSend(sent.data, bytes, ncclUint8, peer, comm_, HandleOf(stream));
          sent.data += bytes;
        }
        if (const int64_t bytes = received.bytes[peer]; bytes > 0) {
          ncclRecv(received.data, bytes, ncclUint8, peer, comm_, HandleOf(stream));
          received.data += bytes;
        }
      }
      return ncclGroupEnd();
    });
  }

  void CheckHealth() override {
    const std::lock_guard lock(mutex_);
    if (comm_ != nullptr) Succeeded(State());
  }

  void Abort() override {
    const std::lock_guard lock(mutex_);
    aborted_ = true;
    if (comm_ == nullptr) return;
    framework_->CleanUp([this] { ncclCommAbort(std::exchange(comm_, nullptr)); });
  }

 private:
  ncclResult_t State() {
    ncclResult_t state = ncclSuccess;
    Succeeded(ncclCommGetAsyncError(comm_, &state));
    return state;
  }

  // Until the communicator is out of ncclInProgress, the call's kernel may not be on its stream.
  void Call(Check check, absl::FunctionRef<ncclResult_t()> call) {
    for (int polls = 0;; ++polls) {
      std::unique_lock lock(mutex_);
      const bool aborted = aborted_;
      ncclResult_t result = ncclInProgress;
      if (!aborted) framework_->OnDevice([&] { result = polls == 0 ? call() : State(); });
      lock.unlock();
      if (Succeeded(result)) return;
      // Most calls are through within microseconds, and the first ones take seconds.
      constexpr int kEagerPolls = 1000;
      if (polls < kEagerPolls && !aborted) {
        std::this_thread::yield();
        continue;
      }
      check();
      if (aborted) throw Error("the NCCL communicator was aborted");
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  std::shared_ptr<cuda::Framework> framework_;
  int rank_;
  int world_;
  int halvings_;
  std::mutex mutex_;  // for the rest, and every call of NCCL
  ncclComm_t comm_ = nullptr;
  ncclRedOp_t scaled_sum_ = ncclSum;
  bool aborted_ = false;
};

}  // namespace

std::shared_ptr<Backend> MakeNcclBackend(std::shared_ptr<cuda::Framework> framework, int rank,
                                         int world) {
  return std::make_shared<NcclBackend>(std::move(framework), rank, world);
}

}  // namespace freestep::collective
