#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "engine/layout/stripes.h"

namespace freestep::collective {

// The part of [offset, offset + bytes) that lies in `window`, which may have no bytes.
inline Range Clip(int64_t offset, int64_t bytes, const Range& window) {
  const int64_t begin = std::max(offset, window.offset);
  const int64_t end = std::min(offset + bytes, window.offset + window.bytes);
  return {begin, std::max<int64_t>(end - begin, 0)};
}

// Ranges of an owner's memory, laid back to back in the order of their addresses.
class Packing {
 public:
  explicit Packing(std::vector<Range> ranges) {
    std::ranges::sort(ranges, {}, &Range::offset);
    for (const Range& range : ranges) {
      if (range.bytes == 0) continue;
      if (runs_.empty() || runs_.back().offset + runs_.back().bytes != range.offset) {
        runs_.push_back({range.offset, 0, bytes_});
      }
      runs_.back().bytes += range.bytes;
      bytes_ += range.bytes;
    }
  }

  int64_t bytes() const { return bytes_; }

  // Where the owner's byte `remote` goes.
  int64_t Packed(int64_t remote) const {
    const Run& run = *std::prev(std::ranges::upper_bound(runs_, remote, {}, &Run::offset));
    return run.packed + remote - run.offset;
  }

  // Calls visit(offset at the owner, offset in `window`, bytes) for each run's part of `window`.
  template <class Visit>
  void ForEachPiece(const Range& window, Visit visit) const {
    for (const Run& run : runs_) {
      const Range part = Clip(run.packed, run.bytes, window);
      if (part.bytes == 0) continue;
      visit(run.offset + part.offset - run.packed, part.offset - window.offset, part.bytes);
    }
  }

 private:
  struct Run {
    int64_t offset;
    int64_t bytes;
    int64_t packed;
  };

  std::vector<Run> runs_;
  int64_t bytes_ = 0;
};

}  // namespace freestep::collective
