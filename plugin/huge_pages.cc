#include "plugin/huge_pages.h"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <map>
#include <memory>
#include <mutex>
#include <ranges>

#include "engine/device/host_memory.h"

namespace freestep {
namespace {

// malloc itself reuses smaller blocks.
constexpr size_t kKeptBytes = size_t{32} << 20;

void Advise(void* start, size_t bytes, int advice) {
  if (std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, advice);
  }
}

class AdvisingAllocator : public c10::Allocator {
 public:
  // Storages remember their allocator, so it is never destroyed.
  static AdvisingAllocator& Get() {
    static auto* const allocator = new AdvisingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes < kKeptBytes ? Fresh(bytes) : KeptOrFresh(bytes);
    return {data, data, Free, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return Free; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  // What is still in use, such as an optimizer's state, is no temporary.
  void ForgetUsed() {
    const std::lock_guard lock(mutex_);
    used_.clear();
  }

  void FreeKept() {
    const std::lock_guard lock(mutex_);
    for (void* data : kept_ | std::views::values) Plain().raw_deallocate(data);
    kept_.clear();
  }

 private:
  static c10::Allocator& Plain() { return *c10::GetDefaultCPUAllocator(); }

  static void* Fresh(size_t bytes) {
    void* data = Plain().raw_allocate(bytes);
    Advise(data, bytes, MADV_HUGEPAGE);
    return data;
  }

  static void Free(void* data) {
    AdvisingAllocator& self = Get();
    const std::lock_guard lock(self.mutex_);
    const auto used = self.used_.extract(data);
    if (!used) return Plain().raw_deallocate(data);
    Advise(data, used.mapped(), MADV_FREE);
    self.kept_.emplace(used.mapped(), data);
  }

  void* KeptOrFresh(size_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto kept = kept_.extract(bytes);
    // So the peak of a step does not rise.
    if (!kept) FreeKept();
    void* data = kept ? kept.mapped() : Fresh(bytes);
    used_[data] = bytes;
    return data;
  }

  std::recursive_mutex mutex_;
  std::map<void*, size_t> used_;
  std::multimap<size_t, void*> kept_;
};

}  // namespace

void AdviseHugePages(bool on) {
  AdvisingAllocator* const advising = &AdvisingAllocator::Get();
  c10::Allocator* const plain = c10::GetDefaultCPUAllocator();
  advising->ForgetUsed();
  // Someone else's allocator stays.
  if (c10::GetCPUAllocator() != (on ? plain : advising)) return;
  c10::SetCPUAllocator(on ? advising : plain);
}

void FreeKeptPages() { AdvisingAllocator::Get().FreeKept(); }

}  // namespace freestep
