#include "engine/transport/peer_transport.h"

#include <utility>

namespace freestep {
namespace {

class PeerRegion : public Region {
 public:
  PeerRegion(std::vector<std::unique_ptr<SharedMemory>> parts, int rank)
      : parts_(std::move(parts)), rank_(rank) {}

  std::byte* local() const override { return parts_[rank_]->data(); }

  static std::byte* At(const Region& region, int owner, int64_t offset) {
    return static_cast<const PeerRegion&>(region).parts_[owner]->data() + offset;
  }

 private:
  std::vector<std::unique_ptr<SharedMemory>> parts_;
  int rank_;
};

float* AsFloats(std::byte* data) { return reinterpret_cast<float*>(data); }

}  // namespace

PeerTransport::PeerTransport(std::unique_ptr<PeerGroup> group, Device& device, Scheduler& scheduler)
    : group_(std::move(group)),
      device_(device),
      fetch_stream_(device.NewStream()),
      add_stream_(device.NewStream()),
      sender_(scheduler.NewQueue()) {}

std::shared_ptr<Region> PeerTransport::Allocate(int64_t bytes, const Purpose& purpose) {
  return std::make_shared<PeerRegion>(group_->Share(bytes, purpose), rank());
}

std::shared_ptr<Event> PeerTransport::Fetch(const Region& region, std::span<const Segment> table,
                                            std::byte* to) {
  std::vector<CopyOp> ops;
  ops.reserve(table.size());
  for (const Segment& segment : table) {
    ops.push_back(
        {PeerRegion::At(region, segment.owner, segment.remote), to + segment.local, segment.bytes});
  }
  fetch_stream_->WaitFor(device_.compute().Record());
  fetch_stream_->Copy(std::move(ops));
  return fetch_stream_->Record();
}

std::shared_ptr<Event> PeerTransport::Add(const Region& region,
                                          std::span<const Contribution> bucket) {
  std::vector<std::vector<AddOp>> slices(world());
  for (const Contribution& part : bucket) {
    float* to = AsFloats(PeerRegion::At(region, part.owner, part.remote));
    slices[part.owner].push_back({part.from, part.dtype, part.scale, to, part.count});
  }
  sender_->Submit([this, slices = std::move(slices), ready = device_.compute().Record()]() mutable {
    // A lock is never held across a wait for the model.
    ready->Wait();
    AddSlices(slices);
  });
  return WorkQueue::Record(sender_);
}

void PeerTransport::AddSlices(std::vector<std::vector<AddOp>>& slices) {
  // Each rank starts at a different owner, so ranks in step do not queue for one lock.
  for (int turn = 0; turn < world(); ++turn) {
    const int owner = (rank() + turn) % world();
    if (slices[owner].empty()) continue;
    group_->WithLock(owner, [&] {
      add_stream_->Add(std::move(slices[owner]));
      add_stream_->Synchronize();
    });
  }
}

void PeerTransport::Collect(const Region& region, std::span<const Segment> table, std::byte* to,
                            const Purpose& purpose) {
  std::vector<AddOp> adds;
  std::vector<ZeroOp> zeroes;
  for (const Segment& segment : table) {
    std::byte* from = PeerRegion::At(region, segment.owner, segment.remote);
    const int64_t count = segment.bytes / SizeOf(DType::kFloat32);
    adds.push_back({from, DType::kFloat32, 1, AsFloats(to + segment.local), count});
    zeroes.push_back({from, segment.bytes});
  }
  Fence(purpose);
  device_.compute().Add(std::move(adds));
  device_.compute().Zero(std::move(zeroes));
  Fence(purpose);
}

void PeerTransport::Fence(const Purpose& purpose) {
  WorkQueue::Record(sender_)->Wait();
  fetch_stream_->Synchronize();
  device_.compute().Synchronize();
  group_->Fence(purpose);
}

}  // namespace freestep
