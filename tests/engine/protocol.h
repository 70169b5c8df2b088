// The agreement among many ranks. Each has its real Voter and follows a script, and all share one
// Agreement, since their copies would be equal. No data moves, so a thousand ranks take little
// time.
#pragma once

#include <cstdint>
#include <vector>

#include "tests/engine/script.h"

namespace freestep {

// Of one step, for the whole job.
struct Traffic {
  int64_t rounds = 0;
  int64_t vote_bytes = 0;  // that each rank receives
  int64_t gathers = 0;     // of one layer each
  int64_t reductions = 0;
};

// `scripts` are by rank. Throws Error if the ranks deadlock or make no progress, or unless each
// request is met exactly once, by its own item, and before the rank's next fence ends.
std::vector<Traffic> RunProtocol(const Plot& plot, const std::vector<std::vector<Line>>& scripts);

// Training of a language model of 28 layers, behind a vision tower of 12 that is registered after
// it.
struct MultimodalJob {
  static constexpr Plot kPlot{.layers = 40, .resident = 6, .prefetch = 2};
  static constexpr int kMicroBatches = 2;

  int world = 0;
  double pictures = 1;  // the chance that a micro-batch has any
  bool uneven = false;  // a rank has a second micro-batch only half of the time

  // The sum over `steps`, after two in which all ranks have seen both kinds of sample.
  Traffic Run(int steps) const;
};

}  // namespace freestep
