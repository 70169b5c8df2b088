// All that the engine takes from threads and the clock, so that a simulator can replace it.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "engine/device/work_queue.h"

namespace freestep {

using Seconds = std::chrono::duration<double>;

class Scheduler {
 public:
  virtual ~Scheduler() = default;

  virtual std::shared_ptr<WorkQueue> NewQueue() = 0;
  // Whether a queue's work may run before it is waited for.
  virtual bool concurrent() const { return true; }

  // Returns when `word`, which other processes may share, no longer holds `seen`, or sooner.
  virtual void Sleep(const std::atomic<uint32_t>& word, uint32_t seen) = 0;
  virtual void Wake(std::atomic<uint32_t>& word) = 0;

  // Time since an arbitrary start. It never runs backwards.
  virtual Seconds Elapsed() = 0;

  // Polled by a thread that waits for other ranks. It throws to end the wait.
  virtual void CheckInterrupts() {}
  // Runs `work`, which may wait for other ranks, without holding the program's other threads up.
  virtual void Block(absl::FunctionRef<void()> work) { work(); }
};

// Real threads, futexes and time.
class ThreadScheduler : public Scheduler {
 public:
  // Queues get a thread each if the job's `compute_threads`, over all ranks, leave a core free.
  // Otherwise a thread could overlap nothing, and their work runs when it is waited for.
  explicit ThreadScheduler(int compute_threads);

  std::shared_ptr<WorkQueue> NewQueue() override;
  bool concurrent() const override { return core_to_spare_; }
  void Sleep(const std::atomic<uint32_t>& word, uint32_t seen) override;
  void Wake(std::atomic<uint32_t>& word) override;
  Seconds Elapsed() override;

 private:
  bool core_to_spare_;
};

}  // namespace freestep
