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
  transport_.meter().weight_bytes += ranges_[0].bytes * transport_.world();
  const auto waiting = transport_.meter().Waiting();
  transport_.Replicate(*region_, ranges_, purpose_);
}

}  // namespace freestep
