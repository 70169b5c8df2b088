#include "tests/cuda/cuda_rank.h"

#include <gtest/gtest.h>

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "engine/transport/peer_probe.h"
#include "engine/transport/peer_transport.h"

namespace freestep {

class CudaRank::Framework : public cuda::Framework {
 public:
  explicit Framework(fake::Gpu& gpu)
      : gpu_(gpu), other_(reinterpret_cast<cudaStream_t>(gpu.NewStream())) {}

  void OnDevice(absl::FunctionRef<void()> work) override {
    ++fake::Gpu::made_current;
    const absl::Cleanup restore = [] { --fake::Gpu::made_current; };
    work();
  }
  cudaStream_t CurrentStream() override { return current_; }
  Buffer Allocate(int64_t bytes) override { return gpu_.AllocateCached(bytes, current_); }
  void ReleaseCache() override {}

  void SwitchStreams() { std::swap(current_, other_); }

 private:
  fake::Gpu& gpu_;
  cudaStream_t current_ = nullptr;
  cudaStream_t other_;
};

CudaRank::CudaRank(Simulator& simulator, int rank, fake::Gpu& gpu)
    : SimulatedRank(simulator, rank), gpu_(gpu), framework_(std::make_shared<Framework>(gpu)) {
  fake::Gpu::of_thread = &gpu;
  gpu.sleep = [&simulator, rank](const auto& word, uint32_t seen) {
    simulator.Sleep(rank, word, seen);
  };
  device_ = std::make_unique<cuda::CudaDevice>(framework_);
  gpu.on_call = [&simulator, &gpu, rank] {
    Random& random = simulator.random();
    for (int turn = random.Between(0, simulator.eagerness()); turn > 0; --turn) {
      gpu.Advance(random.Between(0, 1000));
    }
    if (simulator.eagerness() > 0 && random.OneIn(50)) gpu.TakeContextLock();
    if (random.OneIn(4)) simulator.Preempt(rank);
  };
}

void CudaRank::Compute(const Access& access, WorkQueue::Task kernel) {
  gpu_.Compute(framework_->CurrentStream(), {access}, std::move(kernel));
}

void CudaRank::Collective() { gpu_.Collective(framework_->CurrentStream()); }

std::shared_ptr<cuda::Framework> CudaRank::framework() const { return framework_; }

void CudaRank::SwitchStreams() { framework_->SwitchStreams(); }

FakeCluster::FakeCluster(int world, fake::Hardware hardware, std::optional<Placement> placement)
    : placement_(placement) {
  machine_.hardware = std::move(hardware);
  machine_.fault = [](const std::string& text) { ADD_FAILURE() << text; };
  for (int rank = 0; rank < world; ++rank) machine_.gpus.emplace_back(machine_, rank);
}

std::unique_ptr<SimulatedRank> FakeCluster::NewRank(Simulator& simulator, int rank) {
  return std::make_unique<CudaRank>(simulator, rank, machine_.gpus[rank]);
}

std::unique_ptr<Transport> FakeCluster::Connect(std::shared_ptr<PeerGroup> group,
                                                SimulatedRank& self) {
  if (!placement_) return ConnectPeers(group, self.device(), self, std::nullopt);
  return std::make_unique<PeerTransport>(std::move(group), self.device(), self, *placement_);
}

}  // namespace freestep
