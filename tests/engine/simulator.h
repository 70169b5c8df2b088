// Runs the real engine under a schedule that a seed alone decides.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <random>
#include <vector>

#include "engine/device/device.h"
#include "engine/device/scheduler.h"
#include "engine/transport/peer_group.h"
#include "engine/transport/transport.h"
#include "tests/engine/access.h"

namespace freestep {

class Random {
 public:
  explicit Random(uint64_t seed) : bits_(seed) {}
  // From `low` to `high`, both included.
  int Between(int low, int high) { return low + static_cast<int>(bits_() % (high - low + 1)); }
  bool OneIn(int count) { return Between(1, count) == 1; }
  template <class Items>
  auto& Of(Items& items) {
    return items[Between(0, static_cast<int>(items.size()) - 1)];
  }

 private:
  std::mt19937_64 bits_;
};

// Ranks are threads, of which exactly one runs at a time, until it yields or sleeps. No queue has a
// thread: its tasks run when they are waited for, or now and then when their rank yields.
class Simulator {
 public:
  Simulator(int world, uint64_t seed);

  // A rank's thread calls Start before it touches anything shared, and Finish last.
  void Start(int rank);
  void Finish(int rank);

  // Perhaps lets another rank run. Yield first lets some of this rank's queued work run.
  void Preempt(int rank);
  void Yield(int rank);
  // Throws on every rank once all are asleep.
  void Sleep(int rank, const std::atomic<uint32_t>& word, uint32_t seen);
  std::shared_ptr<WorkQueue> NewQueue(int rank);

  Random& random() { return random_; }
  // From 0, for streams that are as late as can be, to prompt ones.
  int eagerness() const { return eagerness_; }

 private:
  struct Rank {
    std::condition_variable turn;
    std::function<bool()> can_run = [] { return true; };
    bool finished = false;
    std::vector<std::weak_ptr<WorkQueue>> queues;
  };

  void PassTurn();
  void Switch(int rank);

  Random random_;
  int eagerness_;
  std::deque<Rank> ranks_;
  std::mutex mutex_;
  Rank* running_;  // the only member that needs the mutex: the turn guards all others
  bool deadlocked_ = false;
};

// One rank's view of the simulator: its scheduler, its device, and its model's own work.
class SimulatedRank : public Scheduler {
 public:
  SimulatedRank(Simulator& simulator, int rank) : simulator_(simulator), rank_(rank) {}

  std::shared_ptr<WorkQueue> NewQueue() override { return simulator_.NewQueue(rank_); }
  void Sleep(const std::atomic<uint32_t>& word, uint32_t seen) override {
    simulator_.Sleep(rank_, word, seen);
  }
  void Wake(std::atomic<uint32_t>& /*word*/) override {}
  Seconds Elapsed() override { return {}; }
  void Yield() { simulator_.Yield(rank_); }

  virtual Device& device() = 0;
  // Queues a kernel of the model, which runs late, like all work of a stream.
  virtual void Compute(const Access& access, WorkQueue::Task kernel) = 0;
  // Queues a collective of the script's own, which all ranks do.
  virtual void Collective() {}

 private:
  Simulator& simulator_;
  int rank_;
};

// The hardware of a simulated job.
class Backend {
 public:
  virtual ~Backend() = default;
  // Called before the rank's first turn, so it touches nothing shared.
  virtual std::unique_ptr<SimulatedRank> NewRank(Simulator& simulator, int rank) = 0;
  virtual std::unique_ptr<Transport> Connect(std::shared_ptr<PeerGroup> group,
                                             SimulatedRank& self) = 0;
};

// Runs `body` on each rank. An exception fails the current test.
void SimulateGroup(int world, uint64_t seed, Backend& backend,
                   const std::function<void(SimulatedRank&, std::shared_ptr<PeerGroup>)>& body);
// The same over the transport that `backend` connects.
void SimulateRanks(int world, uint64_t seed, Backend& backend,
                   const std::function<void(SimulatedRank&, Transport&)>& body);

}  // namespace freestep
