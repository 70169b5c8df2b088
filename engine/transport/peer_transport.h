#pragma once

#include <map>
#include <memory>
#include <string>

#include "engine/device/device.h"
#include "engine/device/scheduler.h"
#include "engine/transport/peer_group.h"
#include "engine/transport/peer_memory.h"
#include "engine/transport/transport.h"

namespace freestep {

// The transport for one host. An owner does nothing: a fetch is a copy out of its memory, and a
// sender adds into its sums under its lock.
//
// `placement` says which memory the ranks share. If that is the host's while the shards are on an
// accelerator, they also share a *mirror* of the whole, so that a fetch is one copy.
class PeerTransport : public Transport {
 public:
  // `device` outlives the transport. `remark` goes into its name.
  PeerTransport(std::shared_ptr<PeerGroup> group, Device& device, Scheduler& scheduler,
                Placement placement, std::string remark = "");

  std::string name() const override;
  int rank() const override { return group_->rank(); }
  int world() const override { return group_->world(); }
  bool prefetching_pays() const override { return concurrent_; }

  std::shared_ptr<Region> AllocateShards(const ShardSpec& spec, const Purpose& purpose) override;
  std::shared_ptr<Region> AllocateSums(const SumSpec& spec, const Purpose& purpose) override;
  void Expose(const Region& region, const Extent& extent) override;
  std::shared_ptr<Event> Fetch(const Region& region, const Extent& extent, std::byte* to) override;
  void Await(const std::shared_ptr<Event>& arrival) override;
  std::shared_ptr<Event> Add(const Region& region, int bucket, std::span<const Contribution> parts,
                             const std::string& label) override;
  void Collect(const Region& region, std::byte* to, const Purpose& purpose) override;
  void Replicate(const Region& region, std::span<const Extent> ranges,
                 const Purpose& purpose) override;
  void Fence(const Purpose& purpose) override;
  void Gate(const ForeignCall& call) override;
  // It uses neither the device nor CheckInterrupts.
  void Leave() override;

 private:
  void AddSlices(std::vector<std::vector<AddOp>>& slices);
  void FinishAdds();

  std::shared_ptr<PeerGroup> group_;
  Device& device_;
  Placement placement_;
  std::string remark_;
  bool concurrent_;
  PeerMemory memory_;
  std::map<Placement, std::unique_ptr<Stream>> fetch_streams_;  // by what they read
  std::unique_ptr<Stream> add_stream_;
  // Waits for locks and for the device, so that neither the model nor a kernel ever does.
  std::shared_ptr<WorkQueue> sender_;
};

}  // namespace freestep
