// Moves bytes between ranks. Every transfer is addressed by what it carries, never by its position
// in a sequence of calls, so callers need to agree on nothing between two fences.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/device/device.h"
#include "engine/layout/pass.h"
#include "engine/layout/stripes.h"
#include "engine/transport/meter.h"
#include "engine/transport/purpose.h"

namespace freestep {

// Memory of one size on every rank, zero at first. Only the transport that made it reaches the
// other ranks' parts. It stays valid while the object lives, even if those ranks have dropped
// theirs.
class Region {
 public:
  virtual ~Region() = default;
  // This rank's part, as the device's streams address it.
  virtual std::byte* local() const = 0;
  // The same as the host addresses it, if the device is an accelerator and the part is not in its
  // memory. Otherwise null.
  virtual std::byte* offloaded() const = 0;
};

// For each transfer that a region may see, the bytes that it can touch at every owner.
using Catalog = std::vector<std::vector<Range>>;

// A range of the *whole*, which is all of a region's contents in gathered order.
struct Extent {
  std::string label;  // for profilers
  int64_t start = 0;  // in the whole
  int64_t bytes = 0;
  std::vector<Segment> table;  // where the owners have it, with `local` counted from `start`
  int index = 0;               // in the region's catalog
};

// A region for ranks to fetch from.
struct ShardSpec {
  int64_t bytes = 0;  // on each rank
  int64_t whole_bytes = 0;
  uint64_t whole_digest = 0;  // of the gathered order
  bool offload = false;       // to host memory
  Catalog extents = {};
};

// A region for ranks to add to.
struct SumSpec {
  int64_t bytes = 0;  // of each owner
  // What Collect brings to this rank. No two ranks name the same bytes.
  std::vector<Segment> collect = {};
  Catalog buckets = {};
  // Each rank has sums of its own for all owners, one after another, and adds to them itself.
  bool local = false;
  // 16-bit gradients are not summed in 16 bits, even if that doubles their traffic.
  bool fp32_only = false;
  bool offload = false;  // to host memory
};

// Part of a gradient, on its way to the fp32 sums at byte `remote` of its owner's memory.
struct Contribution {
  int owner = 0;
  int64_t remote = 0;
  const std::byte* from = nullptr;
  DType dtype = DType::kFloat32;
  float scale = 1;
  int64_t count = 0;
};

// A call of another library in which this rank may wait for others.
struct ForeignCall {
  Purpose purpose;
  std::string group;      // a name that only its members use
  int members = 0;        // how many; zero if it cannot be matched with other ranks' calls
  bool optional = false;  // ranks may also skip it
};

// Calls marked "collective" are made by all ranks in one order, from one thread at a time. The
// others are this rank's own business, though they may wait until other ranks make some call.
// Regions and buffers outlive the transfers that use them, and the transport outlives their events.
// Failures throw Error. No wait is endless, and after one in a collective call every later one
// fails too.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual std::string name() const = 0;
  virtual int rank() const = 0;
  virtual int world() const = 0;
  // A bucket below this is not worth a transfer of its own, whatever the user's limit.
  virtual int64_t least_bucket_numel() const { return 0; }
  // Whether adds reach each sum in an order that does not depend on timing.
  virtual bool reproducible() const { return false; }
  // Whether a fetch gains by being asked for before it is needed.
  virtual bool prefetching_pays() const { return true; }
  // Its callers keep it.
  Meter& meter() { return meter_; }

  // Collective. The first is for Expose, Fetch and Replicate, and the second for Add and Collect.
  virtual std::shared_ptr<Region> AllocateShards(const ShardSpec& spec, const Purpose& purpose) = 0;
  virtual std::shared_ptr<Region> AllocateSums(const SumSpec& spec, const Purpose& purpose) = 0;

  // After the next fence, fetches of `extent` see what the compute stream has written to this
  // rank's shards so far.
  virtual void Expose(const Region& region, const Extent& extent) = 0;

  // Copies `extent` from its owners to `to`, behind the work now on the compute stream. Only Await
  // makes a stream wait for the result.
  virtual std::shared_ptr<Event> Fetch(const Region& region, const Extent& extent,
                                       std::byte* to) = 0;
  // Orders the compute stream behind a fetch.
  virtual void Await(const std::shared_ptr<Event>& arrival) = 0;

  // Adds `parts` of a bucket to their owners' sums, behind the work now on the compute stream.
  // They name no sum twice.
  virtual std::shared_ptr<Event> Add(const Region& region, int bucket,
                                     std::span<const Contribution> parts,
                                     const std::string& label) = 0;

  // Follows a run of fetches or adds, which need not start before it.
  virtual void Flush() {}

  // Where this rank is. They let ranks share transfers, and affect nothing but traffic.
  virtual void BeginPass(const Region& /*region*/, Pass /*pass*/) {}
  virtual void Use(const Region& /*region*/, int /*extent*/) {}
  virtual void EndBackward() {}

  // Collective. Adds the fp32 values that the spec names to `to`, and zeroes them at their source.
  // It includes all adds that any rank made before, and none made after.
  virtual void Collect(const Region& region, std::byte* to, const Purpose& purpose) = 0;

  // Collective. Each rank's part is the whole, cut into equal `ranges`, and it has written its own.
  // Gives every rank the others'.
  virtual void Replicate(const Region& region, std::span<const Extent> ranges,
                         const Purpose& purpose) = 0;

  // Collective. Returns once every rank has arrived, and no transfer or device work from before can
  // touch this rank's memory.
  virtual void Fence(const Purpose& purpose) = 0;

  // Comes before each collective of another library, on any thread. That collective can stall all
  // work of this rank until the others have launched theirs, so they must need none.
  virtual void Gate(const ForeignCall& call) = 0;

  // Comes as the process ends well. It returns once no other rank can need this one, and never
  // throws Error.
  virtual void Leave() = 0;

 private:
  Meter meter_;
};

}  // namespace freestep
