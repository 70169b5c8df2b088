#pragma once

#include <memory>

#include "engine/device/device.h"
#include "engine/device/scheduler.h"
#include "engine/transport/peer_group.h"
#include "engine/transport/transport.h"

namespace freestep {

// The transport for one host, with all regions in host memory. An owner does nothing: a fetch is a
// copy out of its memory, and a sender adds into its sums under its lock.
// `device` outlives the transport.
class PeerTransport : public Transport {
 public:
  PeerTransport(std::unique_ptr<PeerGroup> group, Device& device, Scheduler& scheduler);

  const char* name() const override { return "peer (host memory)"; }
  int rank() const override { return group_->rank(); }
  int world() const override { return group_->world(); }

  std::shared_ptr<Region> Allocate(int64_t bytes, const Purpose& purpose) override;
  std::shared_ptr<Event> Fetch(const Region& region, std::span<const Segment> table,
                               std::byte* to) override;
  std::shared_ptr<Event> Add(const Region& region, std::span<const Contribution> bucket) override;
  void Collect(const Region& region, std::span<const Segment> table, std::byte* to,
               const Purpose& purpose) override;
  void Fence(const Purpose& purpose) override;

 private:
  void AddSlices(std::vector<std::vector<AddOp>>& slices);

  std::unique_ptr<PeerGroup> group_;
  Device& device_;
  std::unique_ptr<Stream> fetch_stream_;
  std::unique_ptr<Stream> add_stream_;
  // Waits for locks and for the device, so that neither the model nor a kernel ever does.
  std::shared_ptr<WorkQueue> sender_;
};

}  // namespace freestep
