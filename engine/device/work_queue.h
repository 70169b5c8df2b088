#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>

#include "engine/device/device.h"

namespace freestep {

// Tasks that run one at a time, in order: on a thread that calls Serve, or else on the first thread
// that waits for them. A queue that nobody serves is therefore a maximally delayed stream.
// After a task has thrown, the later ones are skipped and every wait throws the same. Thread-safe.
class WorkQueue {
 public:
  using Task = std::function<void()>;

  void Submit(Task task);

  // Done once all tasks submitted so far are. It keeps `queue` alive.
  static std::shared_ptr<Event> Record(std::shared_ptr<WorkQueue> queue);

  // Runs the oldest task here. False if there is none, or one is running.
  bool RunOne();

  // Runs tasks as they come, until Close.
  void Serve();
  void Close();

 private:
  class Marker;

  bool Runnable() const { return !running_ && !tasks_.empty(); }
  void RunFront(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable server_;
  std::condition_variable waiters_;
  std::deque<Task> tasks_;
  uint64_t submitted_ = 0;
  uint64_t finished_ = 0;
  bool running_ = false;
  bool closed_ = false;
  std::exception_ptr failure_;
};

}  // namespace freestep
