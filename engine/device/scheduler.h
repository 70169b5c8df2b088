// All that the engine takes from threads and the clock, so that a simulator can replace it.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>

#include "engine/device/work_queue.h"

namespace freestep {

using Seconds = std::chrono::duration<double>;

class Scheduler {
 public:
  virtual ~Scheduler() = default;

  virtual std::shared_ptr<WorkQueue> NewQueue() = 0;

  // Returns when `word`, which other processes may share, no longer holds `seen`, or sooner.
  virtual void Sleep(const std::atomic<uint32_t>& word, uint32_t seen) = 0;
  virtual void Wake(std::atomic<uint32_t>& word) = 0;

  // Time since an arbitrary start. It never runs backwards.
  virtual Seconds Elapsed() = 0;

  // Polled by the thread that waits at a fence. It throws to end the wait.
  virtual void CheckInterrupts() {}
};

// A thread for each queue, and futexes.
class ThreadScheduler : public Scheduler {
 public:
  std::shared_ptr<WorkQueue> NewQueue() override;
  void Sleep(const std::atomic<uint32_t>& word, uint32_t seen) override;
  void Wake(std::atomic<uint32_t>& word) override;
  Seconds Elapsed() override;
};

}  // namespace freestep
