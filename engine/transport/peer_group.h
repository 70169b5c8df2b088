#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "engine/device/scheduler.h"
#include "engine/device/shared_memory.h"
#include "engine/transport/observer.h"
#include "engine/transport/purpose.h"

namespace freestep {

// Ranks with the same identity can open each other's memory.
std::string HostIdentity();

// The ranks of one host, joined by a control page each: fences, a lock for each owner, and the
// exchange of messages. A wait ends with an error when the rank waited for is gone, or on a
// timeout.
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

  // Collective, and a fence. Returns what `step` returned on each rank, up to 1,000 bytes. If it
  // throws Error on any rank, all throw SharedError.
  std::vector<std::string> Exchange(const Purpose& purpose, absl::FunctionRef<std::string()> step);
  // The same for a step without a result.
  void Agree(const Purpose& purpose, absl::FunctionRef<void()> step);

  void Observe(std::unique_ptr<Observer> observer) { observer_ = std::move(observer); }

  // Counts this rank as gone, and waits until all are, or for the timeout.
  void Leave();

  // Runs `work` while no other rank holds the lock of `owner`. One thread at a time may call it,
  // also during another thread's collective call.
  void WithLock(int owner, absl::FunctionRef<void()> work);

 private:
  struct Page;

  PeerGroup(int rank, Scheduler& scheduler, Seconds timeout)
      : rank_(rank), scheduler_(scheduler), timeout_(timeout) {}

  Page& page(int rank) const;
  bool Present(int rank) const;
  void Meet(const Purpose& purpose, std::string_view message, bool failed);
  void AwaitArrivals(const Purpose& purpose);

  int rank_;
  Scheduler& scheduler_;
  Seconds timeout_;
  std::vector<std::unique_ptr<SharedMemory>> pages_;
  std::unique_ptr<Observer> observer_ = std::make_unique<Observer>();
  uint32_t fences_ = 0;
  std::string failed_at_;  // a fence that did not complete leaves the ranks out of step for good
};

}  // namespace freestep
