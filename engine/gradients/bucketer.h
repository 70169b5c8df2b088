#pragma once

#include <cstdint>
#include <vector>

#include "engine/layout/units.h"

namespace freestep {

// The grad counters: they tell, from the gradients as they come, when the open bucket should go.
// They only save time and memory. Whatever is left goes at the end of backward, and a gradient may
// come any number of times, or never.
class Bucketer {
 public:
  // A bucket goes once it has `limit` elements. `layout` outlives this.
  Bucketer(const Layout& layout, int64_t limit);

  // Counts a gradient into the open bucket. True if the bucket should go now, with it.
  bool Count(ParamId param);

  // The open bucket has gone for the end of a backward pass.
  void EndBackward();

 private:
  struct Counter {
    int seen = 0;
    // Goes up each time that the unit's gradients are complete, so a unit that is called again, as
    // under reentrant checkpointing, is counted afresh.
    int64_t call = 0;
  };

  const Layout& layout_;
  int64_t limit_;
  int64_t open_numel_ = 0;
  std::vector<Counter> counters_;      // by unit
  std::vector<int64_t> seen_in_call_;  // by parameter
};

}  // namespace freestep
