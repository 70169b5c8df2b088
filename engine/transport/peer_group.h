#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "engine/device/scheduler.h"
#include "engine/transport/shared_memory.h"
#include "engine/transport/transport.h"

namespace freestep {

// The ranks of one host, joined by a control page each: fences, a lock for each owner, and the
// exchange of memory. A wait ends with an error when the rank waited for is gone, or on a timeout.
class PeerGroup {
 public:
  // Gives every rank the messages of all, by rank. It is used once, in Join.
  using AllGather = std::function<std::vector<std::string>(const std::string&)>;

  // Collective. `scheduler` outlives the group.
  static std::unique_ptr<PeerGroup> Join(int rank, const AllGather& all_gather,
                                         Scheduler& scheduler, Seconds timeout);

  int rank() const { return rank_; }
  int world() const { return static_cast<int>(pages_.size()); }

  // Collective. What a rank wrote before it arrived is visible to all afterwards.
  void Fence(const Purpose& purpose);

  // Collective. Makes `bytes` on every rank, and returns the mappings of all, by rank.
  std::vector<std::unique_ptr<SharedMemory>> Share(int64_t bytes, const Purpose& purpose);

  // Runs `work` while no other rank holds the lock of `owner`. One thread at a time may call it,
  // also during another thread's collective call.
  void WithLock(int owner, absl::FunctionRef<void()> work);

 private:
  struct Page;

  PeerGroup(int rank, Scheduler& scheduler, Seconds timeout)
      : rank_(rank), scheduler_(scheduler), timeout_(timeout) {}

  Page& page(int rank) const;
  void Meet(const Purpose& purpose, const SharedMemory::Handle& offer);
  void AwaitArrivals(const Purpose& purpose);
  void ComparePurposes() const;

  int rank_;
  Scheduler& scheduler_;
  Seconds timeout_;
  std::vector<std::unique_ptr<SharedMemory>> pages_;
  uint32_t fences_ = 0;
  std::string failed_at_;  // a fence that did not complete leaves the ranks out of step for good
};

}  // namespace freestep
