#include "plugin/huge_pages.h"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <memory>

namespace freestep {
namespace {

class AdvisingAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    constexpr size_t kHugePage = size_t{2} << 20;
    c10::DataPtr pointer = c10::GetDefaultCPUAllocator()->allocate(bytes);
    void* start = pointer.get();
    if (std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
      madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
    }
    return pointer;
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return c10::GetDefaultCPUAllocator()->raw_deleter();
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

void AdviseHugePages(bool on) {
  // Storages remember their allocator, so it is never destroyed.
  static auto* const advising = new AdvisingAllocator;
  c10::Allocator* const plain = c10::GetDefaultCPUAllocator();
  // Someone else's allocator stays.
  if (c10::GetCPUAllocator() != (on ? plain : advising)) return;
  c10::SetCPUAllocator(on ? advising : plain);
}

}  // namespace freestep
