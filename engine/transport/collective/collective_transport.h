#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "engine/transport/collective/agreement.h"
#include "engine/transport/collective/link.h"
#include "engine/transport/collective/mover.h"
#include "engine/transport/collective/store.h"
#include "engine/transport/collective/voter.h"
#include "engine/transport/transport.h"

namespace freestep::collective {

// The transport for several hosts. Every transfer is a collective of all ranks, on which they agree
// first. No thread launches any in the background: a rank serves the others from within its own
// calls, so that all its collectives, freestep's or not, have one order. Thread-safe.
//
// A vote goes out with each Flush, and is counted at the next call that needs the result. So what a
// round holds depends on the ranks' programs alone, never on their timing.
class CollectiveTransport : public Transport {
 public:
  struct Options {
    Seconds timeout;
    int64_t buffer_bytes = 0;  // of each of two; zero chooses by the device
    int64_t least_bucket_numel = int64_t{1} << 22;
  };

  // Collective. `device` and `scheduler` outlive it.
  CollectiveTransport(std::unique_ptr<Mail> mail, std::shared_ptr<Backend> backend, Device& device,
                      Scheduler& scheduler, const Options& options,
                      std::unique_ptr<Observer> observer = std::make_unique<Observer>());
  ~CollectiveTransport() override;

  std::string name() const override;
  int rank() const override { return link_.rank(); }
  int world() const override { return link_.world(); }
  int64_t least_bucket_numel() const override { return least_bucket_numel_; }
  bool reproducible() const override { return true; }

  std::shared_ptr<Region> AllocateShards(const ShardSpec& spec, const Purpose& purpose) override;
  std::shared_ptr<Region> AllocateSums(const SumSpec& spec, const Purpose& purpose) override;
  // Shards are read where they lie.
  void Expose(const Region& /*region*/, const Extent& /*extent*/) override {}
  std::shared_ptr<Event> Fetch(const Region& region, const Extent& extent, std::byte* to) override;
  void Await(const std::shared_ptr<Event>& arrival) override;
  std::shared_ptr<Event> Add(const Region& region, int bucket, std::span<const Contribution> parts,
                             const std::string& label) override;
  void Flush() override;
  void BeginPass(const Region& region, Pass pass) override;
  void Use(const Region& region, int extent) override;
  void EndBackward() override;
  void Collect(const Region& region, std::byte* to, const Purpose& purpose) override;
  void Replicate(const Region& region, std::span<const Extent> ranges,
                 const Purpose& purpose) override;
  void Fence(const Purpose& purpose) override;
  void Gate(const ForeignCall& call) override;
  void Leave() override;

  // Comes instead of Leave as the process ends badly, and tells the other ranks why.
  void Abandon(const std::string& cause) { link_.Fail({cause}); }

 private:
  class Handle;
  class Ticket;
  struct Dropped;

  std::unique_lock<std::mutex> Lock();
  void Run(Link::Activity activity, absl::FunctionRef<void()> work);
  void AtFence(const Purpose& purpose, absl::FunctionRef<void()> work);
  std::shared_ptr<Region> Allocate(size_t items, bool sums, absl::FunctionRef<Store()> make);
  std::shared_ptr<Event> Enqueue(const Item& item, std::shared_ptr<Ticket> ticket);
  void Drive(Ticket& ticket);
  void Meet(State state, const Purpose& purpose, const std::string& group, int members);
  void Post(const Vote& vote);
  Decision FinishRound();
  void Launch(const Decision::Run& run);
  [[noreturn]] void EndAtImpasse(const Decision& decision, State state, const Purpose& purpose);
  void FollowCompute();
  void FinishTransfers();
  void KeepMemoryForGood();

  Device& device_;
  Scheduler& scheduler_;
  std::unique_ptr<Observer> observer_;
  int64_t least_bucket_numel_;
  std::shared_ptr<Backend> backend_;
  Link link_;
  std::shared_ptr<Dropped> dropped_;
  std::atomic<std::thread::id> runner_;
  std::mutex mutex_;  // for the rest, and the link
  std::unique_ptr<Mover> mover_;
  Voter voter_;
  Agreement agreement_;
  std::map<int, std::shared_ptr<Store>> stores_;  // by region, until all ranks have dropped it
  std::map<int64_t, std::shared_ptr<Ticket>> tickets_;  // by serial, until they are launched
  int regions_ = 0;
  bool voting_ = false;
  bool behind_foreign_call_ = false;
};

}  // namespace freestep::collective
