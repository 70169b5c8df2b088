#include "engine/device/scheduler.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <thread>

namespace freestep {
namespace {

// How late a sleeper may notice a lost peer or a signal.
constexpr timespec kLongestSleep{.tv_sec = 0, .tv_nsec = 50'000'000};
// About what it costs to fall asleep and be woken.
constexpr Seconds kWakeUp(30e-6);

struct ServedQueue {
  WorkQueue queue;
  pid_t process = getpid();
  std::thread server{[this] {
    pthread_setname_np(pthread_self(), "freestep");
    // Queued work takes a free core, but does not push the model's own thread off a busy one.
    const sched_param priority{};
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &priority);
    queue.Serve();
  }};
};

void StopAndDelete(ServedQueue* served) {
  // A forked child has the object, but not its thread.
  if (served->process != getpid()) return;
  served->queue.Close();
  served->server.join();
  delete served;
}

int UsableCores() {
  cpu_set_t cores;
  // The call fails only where there are more cores than the set can hold.
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

}  // namespace

ThreadScheduler::ThreadScheduler(int compute_threads)
    : core_to_spare_(UsableCores() > compute_threads) {}

std::shared_ptr<WorkQueue> ThreadScheduler::NewQueue() {
  if (!core_to_spare_) return std::make_shared<WorkQueue>();
  const std::shared_ptr<ServedQueue> served(new ServedQueue, StopAndDelete);
  return {served, &served->queue};
}

void ThreadScheduler::Sleep(const std::atomic<uint32_t>& word, uint32_t seen) {
  for (const Seconds end = Elapsed() + kWakeUp; Elapsed() < end;) {
    if (word.load() != seen) return;
  }
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, &kLongestSleep, nullptr, 0);
}

void ThreadScheduler::Wake(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

Seconds ThreadScheduler::Elapsed() { return std::chrono::steady_clock::now().time_since_epoch(); }

}  // namespace freestep
