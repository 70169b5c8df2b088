#include "engine/coordinator/replica.h"

#include "absl/strings/str_cat.h"

namespace freestep {

Replica::Replica(int64_t range_bytes, const std::string& name, Transport& transport)
    : transport_(transport),
      purpose_{absl::StrCat("the exchange of the weights of ", name)},
      region_(transport.AllocateShards(
          {range_bytes * transport.world(), range_bytes * transport.world()}, purpose_)) {
  for (int owner = 0; owner < transport.world(); ++owner) {
    const int64_t start = owner * range_bytes;
    ranges_.push_back({absl::StrCat("freestep: fetch the weights of rank ", owner),
                       start,
                       range_bytes,
                       {{owner, start, 0, range_bytes}}});
  }
}

void Replica::Publish() {
  transport_.Expose(*region_, ranges_[transport_.rank()]);
  transport_.Fence(purpose_);
  // Each rank starts at a different owner.
  for (int turn = 1; turn < transport_.world(); ++turn) {
    const Extent& range = ranges_[(transport_.rank() + turn) % transport_.world()];
    transport_.Fetch(*region_, range, region_->local() + range.start);
  }
  // Waits for the fetches, and keeps an owner from writing while a slower rank still reads.
  transport_.Fence(purpose_);
}

}  // namespace freestep
