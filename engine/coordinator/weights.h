#pragma once

#include <cstddef>
#include <exception>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "engine/coordinator/coordinator.h"
#include "engine/device/device.h"
#include "engine/layout/stripes.h"
#include "engine/layout/units.h"
#include "engine/transport/transport.h"

namespace freestep {

// One model's sharded weights on one rank: its shards, and the units that the coordinator keeps
// resident. Shards change only between Quiesce and Publish. Not thread-safe.
class Weights {
 public:
  struct Options {
    std::string name;
    Budget budget;
    std::vector<std::vector<ParamId>> contiguous;  // the shards of each list lie back to back
    bool offload = false;                          // the shards are in host memory
  };

  // Collective. The caller fills the shards as it would after Quiesce. `device` and `transport`
  // outlive the result.
  static std::unique_ptr<Weights> Create(std::shared_ptr<const Layout> layout,
                                         const Options& options, Device& device,
                                         Transport& transport);

  Weights(const Weights&) = delete;
  Weights& operator=(const Weights&) = delete;
  ~Weights();

  // This rank's shard, at the host's address if it is offloaded. The memory lives as long as the
  // result.
  Buffer shard(ParamId param) const;

  void BeginPass(Pass pass);
  const Coordinator& coordinator() const { return coordinator_; }

  // Makes the units of `block` ready for the compute stream, until Release.
  void Acquire(BlockId block);
  void Release(BlockId block) { coordinator_.Release(block); }

  // Null unless resident. While a copy of it lives, the unit is not evicted for room, and its
  // memory is not reused even if the unit is dropped.
  const Buffer& buffer(UnitId unit) const { return units_[unit].buffer; }

  // Copies all of one parameter to `to`, ready for the compute stream, past the cache.
  void Gather(ParamId param, std::byte* to);

  // Evicts every unit that is not in use.
  void EvictIdle();
  // For shards that were changed with no Quiesce, between barriers of the caller's own. Other ranks
  // see the change after the second barrier.
  void ExposeAll();

  // Collective. Drops the units of `params`, and returns once no rank reads. Writes may nest.
  void Quiesce(std::span<const ParamId> params, const std::string& reason);
  // Collective. Returns once every rank has written, with the blocks in use fetched again.
  void Publish(const std::string& reason);
  // Publish without the fence: for a write that failed, when other ranks may never come.
  void AbandonWrite();
  bool writing() const { return !open_writes_.empty(); }

 private:
  struct UnitState {
    Extent extent;
    Buffer buffer;
    std::shared_ptr<Event> arrival;  // until the compute stream has waited for it
  };

  Weights(std::shared_ptr<const Layout> layout, const Options& options, Device& device,
          Transport& transport);

  void Fence(const Purpose& purpose);
  void ExposeWritten();
  void Resume();
  void Apply(const std::vector<Action>& actions);
  void Await(UnitId unit);

  std::shared_ptr<const Layout> layout_;
  Device& device_;
  Transport& transport_;
  std::string name_;
  Stripes stripes_;
  std::shared_ptr<Region> shards_;
  std::vector<UnitState> units_;
  Coordinator coordinator_;
  std::vector<std::set<UnitId>> open_writes_{1};  // what each writes, innermost last
  // Once an action has failed, the coordinator's view is wrong for good.
  std::exception_ptr failure_;
};

}  // namespace freestep
