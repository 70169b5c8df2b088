// Moves bytes between ranks. Every transfer is addressed by what it carries, never by its position
// in a sequence of calls, so ranks need to agree on nothing between two fences.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/device/device.h"
#include "engine/layout/stripes.h"

namespace freestep {

// Memory of one size on every rank, zero at first. Only the transport that made it reaches the
// other ranks' parts. It stays valid while the object lives, even if those ranks have exited.
class Region {
 public:
  virtual ~Region() = default;
  // This rank's part, as the device's streams address it.
  virtual std::byte* local() const = 0;
  // The same as the host addresses it, if the device is an accelerator and the part is not in its
  // memory. Otherwise null.
  virtual std::byte* offloaded() const = 0;
};

// A range of the *whole*, which is all of a region's contents in gathered order.
struct Extent {
  std::string label;  // for profilers
  int64_t start = 0;  // in the whole
  int64_t bytes = 0;
  std::vector<Segment> table;  // where the owners have it, with `local` counted from `start`
};

// A region for ranks to fetch from.
struct ShardSpec {
  int64_t bytes = 0;  // on each rank
  int64_t whole_bytes = 0;
  uint64_t whole_digest = 0;  // of the gathered order
  bool offload = false;       // to host memory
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

// What ranks meet for. Ranks that meet for different things all get an error.
struct Purpose {
  std::string text;     // completes "rank 0 is at ..."
  uint64_t digest = 0;  // of what must be the same on every rank
};

// Calls marked "collective" are made by all ranks in one order, from one thread at a time. The
// others are this rank's own business. Regions and buffers outlive the transfers that use them.
// Failures throw Error. No wait is endless, and after one in a collective call every later one
// fails too.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual std::string name() const = 0;
  virtual int rank() const = 0;
  virtual int world() const = 0;

  // Collective. The first is for Expose and Fetch, and the second for Add and Collect.
  virtual std::shared_ptr<Region> AllocateShards(const ShardSpec& spec, const Purpose& purpose) = 0;
  virtual std::shared_ptr<Region> AllocateSums(int64_t bytes, const Purpose& purpose) = 0;

  // After the next fence, fetches of `extent` see what the compute stream has written to this
  // rank's shards so far.
  virtual void Expose(const Region& region, const Extent& extent) = 0;

  // Copies `extent` from its owners to `to`, behind the work now on the compute stream.
  virtual std::shared_ptr<Event> Fetch(const Region& region, const Extent& extent,
                                       std::byte* to) = 0;

  // Adds a bucket to its owners' sums, behind the work now on the compute stream. It names no
  // sum twice.
  virtual std::shared_ptr<Event> Add(const Region& region, std::span<const Contribution> bucket,
                                     const std::string& label) = 0;

  // Collective. Adds the fp32 values of `table` to `to`, owner after owner, and zeroes them at
  // their owners. No two ranks name the same bytes, and only segments of different owners overlap
  // in `to`. It includes all adds that any rank made before, and none made after.
  virtual void Collect(const Region& region, std::span<const Segment> table, std::byte* to,
                       const Purpose& purpose) = 0;

  // Collective. Returns once every rank has arrived with all its transfers and device work done.
  virtual void Fence(const Purpose& purpose) = 0;

  // Comes before each collective of another library, on any thread. That collective's kernel can
  // stall all work of this rank until the others have launched theirs, so they must need none.
  virtual void Gate() = 0;

  // Comes last, as the process ends well. It returns once no other rank can need this one's memory,
  // and uses neither the device nor CheckInterrupts.
  virtual void Leave() = 0;
};

}  // namespace freestep
