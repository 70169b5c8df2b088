#include "engine/transport/collective/store.h"

#include <algorithm>

#include "engine/device/accelerator.h"
#include "engine/device/host_buffer.h"
#include "engine/transport/collective/wire.h"

namespace freestep::collective {
namespace {

struct Claim {
  int64_t owner;
  Range range;
};

Store Allocate(int64_t bytes, bool offload, const Catalog& catalog, Device& device) {
  bytes = std::max<int64_t>(bytes, 1);
  Store store{.memory = {}, .packings = {catalog.begin(), catalog.end()}};
  Accelerator* accelerator = device.accelerator();
  if (accelerator != nullptr && !offload) {
    store.memory = accelerator->AllocateApart(bytes);
    return store;
  }
  const HostBuffer host = HostBuffer::Allocate(device, bytes, "offloading");
  store.memory = host.mapped;
  store.pinned = host.pinned;
  return store;
}

}  // namespace

Store Store::ForShards(const ShardSpec& spec, Device& device) {
  return Allocate(spec.bytes, spec.offload, spec.extents, device);
}

Store Store::ForSums(const SumSpec& spec, const std::vector<std::string>& tables, int rank,
                     Device& device) {
  const auto world = static_cast<int>(tables.size());
  Store store =
      Allocate(spec.bytes * (spec.local ? world + 1 : 1), spec.offload, spec.buckets, device);
  store.local_bytes = spec.local ? spec.bytes : 0;
  store.fp32_only = spec.fp32_only;
  store.routes.table = spec.collect;
  for (int taker = 0; taker < world; ++taker) {
    std::vector<std::vector<Range>> by_owner(world);
    std::string_view message = tables[taker];
    for (const Claim& claim : Take<Claim>(message)) by_owner.at(claim.owner).push_back(claim.range);
    const std::vector<Packing> taken(by_owner.begin(), by_owner.end());
    for (int owner = 0; owner < world; ++owner) {
      if (owner == taker) continue;
      store.routes.longest = std::max(store.routes.longest, taken[owner].bytes());
    }
    store.routes.given.push_back(taken[rank]);
    if (taker == rank) store.routes.taken = taken;
  }
  return store;
}

std::string Store::EncodeTable(const std::vector<Segment>& table) {
  std::vector<Claim> claims;
  claims.reserve(table.size());
  for (const Segment& segment : table) {
    claims.push_back({segment.owner, {segment.remote, segment.bytes}});
  }
  std::string message;
  Put<Claim>(claims, message);
  return message;
}

void Store::Collect(Mover& mover, std::byte* to) const {
  const auto world = static_cast<int>(routes.given.size());
  std::byte* sums = memory.get() + world * local_bytes;
  if (local_bytes > 0) {
    std::vector<Contribution> parts;
    parts.reserve(world);
    for (int owner = 0; owner < world; ++owner) {
      parts.push_back({.owner = owner,
                       .from = memory.get() + owner * local_bytes,
                       .count = local_bytes / SizeOf(DType::kFloat32)});
    }
    mover.Reduce(parts, {}, Packing({{0, local_bytes}}), sums);
    mover.stream().Zero({{memory.get(), world * local_bytes}});
  }
  mover.Redistribute(sums, routes, to);
}

}  // namespace freestep::collective
