#include "engine/device/work_queue.h"

#include <utility>

namespace freestep {

class WorkQueue::Marker : public Event {
 public:
  Marker(std::shared_ptr<WorkQueue> queue, uint64_t position)
      : queue_(std::move(queue)), position_(position) {}

  bool Done() override {
    const std::lock_guard lock(queue_->mutex_);
    return queue_->finished_ >= position_;
  }

  void Wait() override {
    std::unique_lock lock(queue_->mutex_);
    while (queue_->finished_ < position_) {
      if (queue_->Runnable()) {
        queue_->RunFront(lock);
      } else {
        queue_->waiters_.wait(lock);
      }
    }
    if (queue_->Runnable()) queue_->server_.notify_one();
    if (queue_->failure_) std::rethrow_exception(queue_->failure_);
  }

 private:
  std::shared_ptr<WorkQueue> queue_;
  uint64_t position_;
};

void WorkQueue::Submit(Task task) {
  {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    ++submitted_;
  }
  server_.notify_one();
}

std::shared_ptr<Event> WorkQueue::Record(std::shared_ptr<WorkQueue> queue) {
  std::unique_lock lock(queue->mutex_);
  const uint64_t position = queue->submitted_;
  lock.unlock();
  return std::make_shared<Marker>(std::move(queue), position);
}

bool WorkQueue::RunOne() {
  std::unique_lock lock(mutex_);
  if (!Runnable()) return false;
  RunFront(lock);
  return true;
}

void WorkQueue::Serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    server_.wait(lock, [this] { return closed_ || Runnable(); });
    if (closed_) return;
    RunFront(lock);
  }
}

void WorkQueue::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  server_.notify_one();
}

void WorkQueue::RunFront(std::unique_lock<std::mutex>& lock) {
  Task task = std::move(tasks_.front());
  tasks_.pop_front();
  running_ = true;
  std::exception_ptr failure = failure_;
  lock.unlock();
  try {
    if (!failure) task();
  } catch (...) {
    failure = std::current_exception();
  }
  task = nullptr;
  lock.lock();
  failure_ = std::move(failure);
  running_ = false;
  ++finished_;
  waiters_.notify_all();
}

}  // namespace freestep
