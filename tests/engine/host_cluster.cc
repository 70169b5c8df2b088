#include "tests/engine/host_cluster.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "engine/device/host_stream.h"
#include "engine/transport/peer_transport.h"

namespace freestep {
namespace {

// Lets other ranks run in the middle of an add, and so while its sender holds a lock.
class PreemptedStream : public HostStream {
 public:
  PreemptedStream(Simulator& simulator, int rank)
      : HostStream(simulator.NewQueue(rank)), simulator_(simulator), rank_(rank) {}

  void Add(std::vector<AddOp> ops) override {
    // An add reads, and later writes: whatever another rank adds in between is lost.
    std::vector<std::vector<float>> before;
    before.reserve(ops.size());
    for (const AddOp& op : ops) before.emplace_back(op.to, op.to + op.count);
    simulator_.Preempt(rank_);
    for (size_t at = 0; at < ops.size(); ++at) std::ranges::copy(before[at], ops[at].to);
    HostStream::Add(std::move(ops));
  }

 private:
  Simulator& simulator_;
  int rank_;
};

class HostRank : public SimulatedRank, public Device {
 public:
  HostRank(Simulator& simulator, int rank)
      : SimulatedRank(simulator, rank),
        simulator_(simulator),
        rank_(rank),
        compute_queue_(simulator.NewQueue(rank)),
        compute_(compute_queue_) {}

  Device& device() override { return *this; }
  void Compute(const Access& /*access*/, WorkQueue::Task kernel) override {
    compute_queue_->Submit(std::move(kernel));
  }

  Stream& compute() override { return compute_; }
  std::unique_ptr<Stream> NewStream(Placement /*far_end*/) override {
    return std::make_unique<PreemptedStream>(simulator_, rank_);
  }
  void Trim(int64_t /*keep_bytes*/) override {}

  Buffer Allocate(int64_t bytes) override {
    const auto reused = released_.find(bytes);
    std::byte* data = reused != released_.end()
                          ? released_.extract(reused).mapped()
                          : memory_.emplace_back(std::max<int64_t>(bytes, 1), kPoison).data();
    return {data, [this, bytes](std::byte* released) {
              compute_queue_->Submit([=] { std::fill_n(released, bytes, kPoison); });
              released_.emplace(bytes, released);
            }};
  }

 private:
  Simulator& simulator_;
  int rank_;
  std::deque<std::vector<std::byte>> memory_;
  std::multimap<int64_t, std::byte*> released_;
  std::shared_ptr<WorkQueue> compute_queue_;
  HostStream compute_;
};

}  // namespace

std::unique_ptr<SimulatedRank> HostCluster::NewRank(Simulator& simulator, int rank) {
  return std::make_unique<HostRank>(simulator, rank);
}

std::unique_ptr<Transport> HostCluster::Connect(std::shared_ptr<PeerGroup> group,
                                                SimulatedRank& self) {
  return std::make_unique<PeerTransport>(std::move(group), self.device(), self, Placement::kHost);
}

}  // namespace freestep
