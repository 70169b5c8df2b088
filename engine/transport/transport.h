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
  virtual std::byte* local() const = 0;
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

  virtual const char* name() const = 0;
  virtual int rank() const = 0;
  virtual int world() const = 0;

  // Collective.
  virtual std::shared_ptr<Region> Allocate(int64_t bytes, const Purpose& purpose) = 0;

  // Copies `table` from its owners to `to`, behind the work now on the compute stream.
  virtual std::shared_ptr<Event> Fetch(const Region& region, std::span<const Segment> table,
                                       std::byte* to) = 0;

  // Adds a bucket to its owners' sums, behind the work now on the compute stream.
  virtual std::shared_ptr<Event> Add(const Region& region,
                                     std::span<const Contribution> bucket) = 0;

  // Collective. Adds the fp32 values of `table` to `to` in the table's order, and zeroes them at
  // their owners. No two ranks name the same bytes. It includes all adds that any rank made before,
  // and none made after.
  virtual void Collect(const Region& region, std::span<const Segment> table, std::byte* to,
                       const Purpose& purpose) = 0;

  // Collective. Returns once every rank has arrived with all its transfers and device work done.
  virtual void Fence(const Purpose& purpose) = 0;
};

}  // namespace freestep
