// Runs the real engine under a schedule that a seed alone decides.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <vector>

#include "engine/device/device.h"
#include "engine/device/host_stream.h"
#include "engine/device/scheduler.h"
#include "engine/transport/transport.h"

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
  int eagerness_;  // from streams that are as late as can be, to prompt ones
  std::deque<Rank> ranks_;
  std::mutex mutex_;
  Rank* running_;  // the only member that needs the mutex: the turn guards all others
  bool deadlocked_ = false;
};

// One rank's view of the simulator, as its scheduler and its device. Its compute stream is delayed
// like any other. A released buffer is poisoned on that stream, and reused at once.
class SimulatedRank : public Scheduler, public Device {
 public:
  SimulatedRank(Simulator& simulator, int rank);

  std::shared_ptr<WorkQueue> NewQueue() override { return simulator_.NewQueue(rank_); }
  void Sleep(const std::atomic<uint32_t>& word, uint32_t seen) override {
    simulator_.Sleep(rank_, word, seen);
  }
  void Wake(std::atomic<uint32_t>& /*word*/) override {}
  Seconds Elapsed() override { return {}; }

  Stream& compute() override { return compute_; }
  std::unique_ptr<Stream> NewStream() override;
  Buffer Allocate(int64_t bytes) override;
  void Trim(int64_t /*keep_bytes*/) override {}

  void Yield() { simulator_.Yield(rank_); }
  // The model's own work.
  void Compute(WorkQueue::Task kernel) { compute_queue_->Submit(std::move(kernel)); }

 private:
  Simulator& simulator_;
  int rank_;
  std::deque<std::vector<std::byte>> memory_;
  std::multimap<int64_t, std::byte*> released_;
  std::shared_ptr<WorkQueue> compute_queue_;
  HostStream compute_;
};

// Runs `body` on each rank, over the real peer transport. An exception fails the current test.
void SimulateRanks(int world, uint64_t seed,
                   const std::function<void(SimulatedRank&, Transport&)>& body);

}  // namespace freestep
