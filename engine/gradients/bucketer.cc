#include "engine/gradients/bucketer.h"

#include <algorithm>
#include <map>
#include <string>

namespace freestep {
namespace {

// Below this, a bucket costs more in locks and launches than in traffic.
constexpr int64_t kWorthSending = int64_t{1} << 18;

}  // namespace

Bucketer::Bucketer(const Layout& layout, const Stripes& sums, int64_t limit)
    : layout_(layout),
      limit_(limit),
      bucket_of_(layout.places.size()),
      held_in_(layout.places.size(), -1) {
  struct Filling {
    BucketId bucket = -1;
    BlockId block = -1;
    int64_t numel = 0;
  };
  std::map<std::string, Filling> by_dtype;
  for (ParamId param = 0; param < std::ssize(layout.places); ++param) {
    if (!sums.contains(param)) continue;
    const ParamInfo& info = layout.model.params[param];
    Filling& filling = by_dtype[info.dtype];
    // A persistent parameter's gradient comes with those of its neighbours.
    const BlockId block = info.persistent ? filling.block : layout.BlockOf(param);
    if (filling.bucket < 0 || filling.numel >= limit ||
        (block != filling.block && filling.numel >= kWorthSending)) {
      filling = {.bucket = size()};
      buckets_.emplace_back();
    }
    filling.block = block;
    filling.numel += info.numel;
    buckets_[bucket_of_[param] = filling.bucket].params.push_back(param);
  }
}

std::vector<BucketId> Bucketer::Count(ParamId param) {
  const BucketId own = BucketOf(param);
  Bucket& bucket = buckets_[own];
  const int64_t numel = layout_.model.params[param].numel;
  held_in_[param] = bucket.call;
  open_.insert(own);
  bucket.held_numel += numel;
  held_numel_ += numel;
  std::vector<BucketId> going;
  // Unused parameters leave buckets incomplete. Those may hold one bucket's worth between them.
  if (int64_t others = held_numel_ - bucket.held_numel; others > limit_) {
    going = Open();
    std::erase(going, own);
    std::ranges::stable_sort(going, std::greater(),
                             [this](BucketId each) { return buckets_[each].held_numel; });
    size_t count = 0;
    while (others > limit_) others -= buckets_[going[count++]].held_numel;
    going.resize(count);
  }
  if (++bucket.held == bucket.params.size()) going.push_back(own);
  return going;
}

void Bucketer::Empty(BucketId bucket) {
  Bucket& emptied = buckets_[bucket];
  held_numel_ -= emptied.held_numel;
  emptied.held = emptied.held_numel = 0;
  ++emptied.call;
  open_.erase(bucket);
}

}  // namespace freestep
