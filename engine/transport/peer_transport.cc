#include "engine/transport/peer_transport.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

namespace freestep {
namespace {

struct PeerRegion : Region {
  static const PeerRegion& Of(const Region& region) {
    return static_cast<const PeerRegion&>(region);
  }

  std::byte* local() const override { return own.get(); }
  std::byte* offloaded() const override { return mirrored() ? nullptr : parts.pinned; }

  std::byte* At(int owner, int64_t offset) const { return parts.mapped[owner].get() + offset; }
  bool mirrored() const { return mirror_part_bytes > 0; }

  // Calls visit(address, offset from `start`, bytes) for each rank's part of a range of the mirror.
  template <class Visit>
  void ForEachMirrorPiece(int64_t start, int64_t bytes, Visit visit) const {
    for (int64_t done = 0; done < bytes;) {
      const int64_t within = (start + done) % mirror_part_bytes;
      const int64_t count = std::min(bytes - done, mirror_part_bytes - within);
      visit(At(static_cast<int>((start + done) / mirror_part_bytes), within), done, count);
      done += count;
    }
  }

  Parts parts;  // of the mirror if there is one, and else of the region itself
  Placement placement = Placement::kHost;
  Buffer own;
  int64_t mirror_part_bytes = 0;
  std::vector<Segment> collect;  // those of different owners may overlap at this end
};

std::shared_ptr<PeerRegion> Share(PeerMemory& memory, int rank, int64_t bytes, Placement placement,
                                  const Purpose& purpose) {
  auto region = std::make_shared<PeerRegion>();
  region->parts = memory.Share(bytes, placement, purpose);
  region->placement = placement;
  region->own = region->parts.mapped[rank];
  return region;
}

float* AsFloats(std::byte* data) { return reinterpret_cast<float*>(data); }

}  // namespace

PeerTransport::PeerTransport(std::shared_ptr<PeerGroup> group, Device& device, Scheduler& scheduler,
                             Placement placement, std::string remark)
    : group_(std::move(group)),
      device_(device),
      placement_(placement),
      remark_(std::move(remark)),
      concurrent_(scheduler.concurrent()),
      memory_(*group_, device),
      add_stream_(device.NewStream(placement)),
      sender_(scheduler.NewQueue()) {}

std::string PeerTransport::name() const {
  const char* host = device_.accelerator() != nullptr ? "pinned host" : "host";
  return absl::StrCat("peer (", placement_ == Placement::kHost ? host : "GPU", " memory",
                      remark_.empty() ? "" : ": ", remark_, ")");
}

std::shared_ptr<Region> PeerTransport::AllocateShards(const ShardSpec& spec,
                                                      const Purpose& purpose) {
  const Placement placement = spec.offload ? Placement::kHost : placement_;
  if (!fetch_streams_[placement]) fetch_streams_[placement] = device_.NewStream(placement);
  if (placement == Placement::kDevice || spec.offload || device_.accelerator() == nullptr) {
    return Share(memory_, rank(), spec.bytes, placement, purpose);
  }
  const int64_t part_bytes = std::max<int64_t>((spec.whole_bytes + world() - 1) / world(), 1);
  auto region = Share(memory_, rank(), part_bytes, placement,
                      {purpose.text, Mix(purpose.digest, spec.whole_digest)});
  region->mirror_part_bytes = part_bytes;
  region->own = memory_.Keep(spec.bytes, purpose);
  return region;
}

std::shared_ptr<Region> PeerTransport::AllocateSums(const SumSpec& spec, const Purpose& purpose) {
  auto region = Share(memory_, rank(), spec.bytes * (spec.local ? world() : 1),
                      spec.offload ? Placement::kHost : placement_, purpose);
  if (!spec.local) region->collect = spec.collect;
  for (int sender = 0; spec.local && sender < world(); ++sender) {
    for (const Segment& segment : spec.collect) {
      region->collect.push_back(
          {sender, segment.owner * spec.bytes + segment.remote, segment.local, segment.bytes});
    }
  }
  return region;
}

void PeerTransport::Expose(const Region& region, const Extent& extent) {
  const PeerRegion& shards = PeerRegion::Of(region);
  if (!shards.mirrored()) return;
  std::vector<CopyOp> ops;
  for (const Segment& segment : extent.table) {
    if (segment.owner != rank()) continue;
    shards.ForEachMirrorPiece(
        extent.start + segment.local, segment.bytes,
        [&](std::byte* mirror, int64_t offset, int64_t bytes) {
          ops.push_back({shards.local() + segment.remote + offset, mirror, bytes});
        });
  }
  device_.compute().Copy(std::move(ops));
}

std::shared_ptr<Event> PeerTransport::Fetch(const Region& region, const Extent& extent,
                                            std::byte* to) {
  const PeerRegion& shards = PeerRegion::Of(region);
  Stream& stream = *fetch_streams_.at(shards.placement);
  stream.WaitFor(device_.compute().Record());
  device_.Trace(extent.label, extent.bytes, [&] {
    if (shards.mirrored()) {
      shards.ForEachMirrorPiece(extent.start, extent.bytes,
                                [&](std::byte* mirror, int64_t offset, int64_t bytes) {
                                  stream.Copy({{mirror, to + offset, bytes}});
                                });
      return;
    }
    std::vector<CopyOp> ops;
    ops.reserve(extent.table.size());
    for (const Segment& segment : extent.table) {
      ops.push_back({shards.At(segment.owner, segment.remote), to + segment.local, segment.bytes});
    }
    stream.Copy(std::move(ops));
  });
  return stream.Record();
}

void PeerTransport::Await(const std::shared_ptr<Event>& arrival) {
  device_.compute().WaitFor(arrival);
}

std::shared_ptr<Event> PeerTransport::Add(const Region& region, int /*bucket*/,
                                          std::span<const Contribution> parts,
                                          const std::string& label) {
  std::vector<std::vector<AddOp>> slices(world());
  for (const Contribution& part : parts) {
    float* to = AsFloats(PeerRegion::Of(region).At(part.owner, part.remote));
    slices[part.owner].push_back({part.from, part.dtype, part.scale, to, part.count});
  }
  sender_->Submit(
      [this, label, slices = std::move(slices), ready = device_.compute().Record()]() mutable {
        // A lock is never held across a wait for the model.
        ready->Wait();
        device_.Trace(label, 0, [&] { AddSlices(slices); });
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

void PeerTransport::Collect(const Region& region, std::byte* to, const Purpose& purpose) {
  std::vector<std::vector<AddOp>> adds(world());
  std::vector<ZeroOp> zeroes;
  for (const Segment& segment : PeerRegion::Of(region).collect) {
    std::byte* from = PeerRegion::Of(region).At(segment.owner, segment.remote);
    const int64_t count = segment.bytes / SizeOf(DType::kFloat32);
    adds[segment.owner].push_back({from, DType::kFloat32, 1, AsFloats(to + segment.local), count});
    zeroes.push_back({from, segment.bytes});
  }
  Fence(purpose);
  for (std::vector<AddOp>& of_owner : adds) device_.compute().Add(std::move(of_owner));
  device_.compute().Zero(std::move(zeroes));
  Fence(purpose);
}

void PeerTransport::Replicate(const Region& region, std::span<const Extent> ranges,
                              const Purpose& purpose) {
  Expose(region, ranges[rank()]);
  Fence(purpose);
  // Each rank starts at a different owner.
  for (int turn = 1; turn < world(); ++turn) {
    const Extent& range = ranges[(rank() + turn) % world()];
    Fetch(region, range, region.local() + range.start);
  }
  // Waits for the fetches, and keeps an owner from writing while a slower rank still reads.
  Fence(purpose);
}

void PeerTransport::Fence(const Purpose& purpose) {
  FinishAdds();
  for (const auto& [placement, stream] : fetch_streams_) stream->Synchronize();
  device_.compute().Synchronize();
  group_->Fence(purpose);
  memory_.FreeReturnedLoans();
}

void PeerTransport::Gate(const ForeignCall& /*call*/) {
  // An add that stalled behind the collective would keep its lock, and with it other ranks.
  FinishAdds();
  memory_.FreeReturnedLoans();
}

void PeerTransport::Leave() {
  // Host memory lasts as long as anyone maps it.
  if (placement_ == Placement::kDevice) group_->Leave();
}

void PeerTransport::FinishAdds() { WorkQueue::Record(sender_)->Wait(); }

}  // namespace freestep
