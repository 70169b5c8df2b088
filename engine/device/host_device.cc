#include "engine/device/host_device.h"

#include <sys/mman.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <mutex>

#include "engine/error.h"

namespace freestep {
class HostDevice::Pool {
 public:
  ~Pool() { ShrinkTo(0); }

  // Null if no idle buffer has this size.
  std::byte* Take(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    // The one released last is the likeliest to be in the cache.
    const auto [first, end] = idle_.equal_range(bytes);
    if (first == end) return nullptr;
    idle_bytes_ -= bytes;
    return idle_.extract(std::prev(end)).mapped();
  }

  void Give(std::byte* data, int64_t bytes) {
    const std::lock_guard lock(mutex_);
    idle_.emplace(bytes, data);
    idle_bytes_ += bytes;
  }

  void ShrinkTo(int64_t limit) {
    const std::lock_guard lock(mutex_);
    while (idle_bytes_ > limit) {
      const auto largest = idle_.extract(std::prev(idle_.end()));
      munmap(largest.mapped(), largest.key());
      idle_bytes_ -= largest.key();
    }
  }

 private:
  std::mutex mutex_;
  std::multimap<int64_t, std::byte*> idle_;
  int64_t idle_bytes_ = 0;
};

HostDevice::HostDevice(Scheduler& scheduler)
    : scheduler_(scheduler), pool_(std::make_shared<Pool>()) {}

std::unique_ptr<Stream> HostDevice::NewStream(Placement /*far_end*/) {
  return std::make_unique<HostStream>(scheduler_.NewQueue());
}

Buffer HostDevice::Allocate(int64_t bytes) {
  bytes = std::max<int64_t>(bytes, 1);
  std::byte* data = pool_->Take(bytes);
  if (data == nullptr) {
    // So the pool never holds much beyond the most that was ever in use at once.
    Trim(kSlackBytes);
    void* fresh = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (fresh == MAP_FAILED) throw Error("cannot allocate ", bytes, " bytes: ", SystemMessage());
    madvise(fresh, bytes, MADV_HUGEPAGE);
    data = static_cast<std::byte*>(fresh);
  }
  return {data, [pool = pool_, bytes](std::byte* released) { pool->Give(released, bytes); }};
}

void HostDevice::Trim(int64_t keep_bytes) { pool_->ShrinkTo(keep_bytes); }

}  // namespace freestep
