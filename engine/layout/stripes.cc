#include "engine/layout/stripes.h"

namespace freestep {

void Stripes::Append(ParamId param, int64_t numel, int64_t element_bytes) {
  if (param >= std::ssize(shards_)) shards_.resize(param + 1);
  const int64_t shard_numel = (numel + world_ - 1) / world_;
  shards_[param] = {true, bytes_, shard_numel, element_bytes};
  bytes_ += shard_numel * element_bytes;
}

std::vector<Range> Stripes::RangesOf(std::span<const ParamId> params) const {
  std::vector<Range> ranges;
  ranges.reserve(params.size());
  for (const ParamId param : params) {
    const Shard& shard = shards_[param];
    ranges.push_back({shard.offset, shard.numel * shard.element_bytes});
  }
  return ranges;
}

uint64_t Stripes::Digest() const {
  uint64_t digest = 0;
  for (const Shard& shard : shards_) digest = Mix(digest, shard.offset);
  return digest;
}

void Stripes::AppendSegments(ParamId param, int64_t begin, int64_t end, int64_t local,
                             std::vector<Segment>& table) const {
  const int64_t size = shards_[param].element_bytes;
  ForEachPiece(param, begin, end, [&](int owner, int64_t remote, int64_t first, int64_t count) {
    table.push_back({owner, remote, local + (first - begin) * size, count * size});
  });
}

}  // namespace freestep
