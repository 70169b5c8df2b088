#include "engine/coordinator/replica.h"

#include "absl/strings/str_cat.h"

namespace freestep {

Replica::Replica(int64_t range_bytes, const std::string& name, Transport& transport)
    : transport_(transport),
      purpose_{absl::StrCat("the exchange of the weights of ", name)},
      region_(transport.Allocate(range_bytes * transport.world(), purpose_)) {
  // Each rank starts at a different owner.
  for (int turn = 1; turn < transport.world(); ++turn) {
    const int owner = (transport.rank() + turn) % transport.world();
    table_.push_back({owner, owner * range_bytes, owner * range_bytes, range_bytes});
  }
}

void Replica::Publish() {
  transport_.Fence(purpose_);
  transport_.Fetch(*region_, table_, region_->local());
  // Waits for the fetch, and keeps an owner from writing while a slower rank still reads.
  transport_.Fence(purpose_);
}

}  // namespace freestep
