#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "engine/layout/stripes.h"
#include "engine/layout/units.h"

namespace freestep {

using BucketId = int32_t;

// Groups the trained parameters into buckets that are the same on every rank, and keeps the grad
// counters: they tell, from the gradients as they come, when a bucket should go. They only save
// time and memory. Whatever is left goes at the end of backward, and a gradient may come any number
// of times, or never.
class Bucketer {
 public:
  // A bucket has parameters of `sums` that follow each other, and ends with a block or once it has
  // `limit` elements. `layout` outlives this.
  Bucketer(const Layout& layout, const Stripes& sums, int64_t limit);

  BucketId size() const { return static_cast<BucketId>(buckets_.size()); }
  const std::vector<ParamId>& params(BucketId bucket) const { return buckets_[bucket].params; }
  BucketId BucketOf(ParamId param) const { return bucket_of_[param]; }

  // A unit may be called again, as under reentrant checkpointing. If this is true, the bucket goes
  // before the new gradient is counted.
  bool Holds(ParamId param) const { return held_in_[param] == buckets_[BucketOf(param)].call; }
  // Counts a gradient into its bucket. Returns the buckets that should go now.
  std::vector<BucketId> Count(ParamId param);
  // The buckets that hold a gradient, last first.
  std::vector<BucketId> Open() const { return {open_.rbegin(), open_.rend()}; }
  // The bucket has gone.
  void Empty(BucketId bucket);

 private:
  struct Bucket {
    std::vector<ParamId> params;
    int64_t call = 0;  // how often it has gone
    size_t held = 0;
    int64_t held_numel = 0;
  };

  const Layout& layout_;
  int64_t limit_;
  int64_t held_numel_ = 0;
  std::vector<Bucket> buckets_;
  std::set<BucketId> open_;
  std::vector<BucketId> bucket_of_;  // by parameter
  std::vector<int64_t> held_in_;     // by parameter: a call of its bucket
};

}  // namespace freestep
