// Where the shards of each parameter lie in the ranks' memory, and the segment tables that follow.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/layout/model.h"

namespace freestep {

struct Range {
  int64_t offset = 0;
  int64_t bytes = 0;
};

// One contiguous piece of a transfer. All figures are bytes.
struct Segment {
  int owner = 0;
  int64_t remote = 0;  // from the start of the owner's memory
  int64_t local = 0;   // from the start of this rank's buffer
  int64_t bytes = 0;

  bool operator==(const Segment&) const = default;
};

// ZeRO-3's split: rank r owns ceil(numel / world) elements of each parameter, from r times that
// count on. A parameter's shard has the same offset, and with padding the same size, on every rank.
class Stripes {
 public:
  explicit Stripes(int world) : world_(world) {}

  // Puts the shards of `param` directly after those added before.
  void Append(ParamId param, int64_t numel, int64_t element_bytes);
  void Align() { bytes_ = Aligned(bytes_); }

  bool contains(ParamId param) const { return param < std::ssize(shards_) && shards_[param].added; }
  int64_t offset(ParamId param) const { return shards_[param].offset; }
  // Where each rank has its shard of each of `params`, with its padding.
  std::vector<Range> RangesOf(std::span<const ParamId> params) const;
  int64_t bytes() const { return bytes_; }
  // Equal on two ranks only if they lay the shards out alike.
  uint64_t Digest() const;

  // Calls visit(owner, offset in the owner's memory in bytes, first element, element count) for
  // each non-empty shard's part of the elements [begin, end) of `param`.
  template <class Visit>
  void ForEachPiece(ParamId param, int64_t begin, int64_t end, Visit visit) const {
    const Shard& shard = shards_[param];
    while (begin < end) {
      const int64_t owner = begin / shard.numel;
      const int64_t within = begin % shard.numel;
      const int64_t count = std::min(end - begin, shard.numel - within);
      visit(static_cast<int>(owner), shard.offset + within * shard.element_bytes, begin, count);
      begin += count;
    }
  }

  // Appends the segments that bring elements [begin, end) of `param` to byte `local` of a buffer.
  void AppendSegments(ParamId param, int64_t begin, int64_t end, int64_t local,
                      std::vector<Segment>& table) const;

 private:
  struct Shard {
    bool added = false;
    int64_t offset = 0;
    int64_t numel = 0;
    int64_t element_bytes = 0;
  };

  int world_;
  int64_t bytes_ = 0;
  std::vector<Shard> shards_;
};

}  // namespace freestep
