#pragma once

#include <cstdint>

#include "tests/engine/simulator.h"

namespace freestep {

// What a simulated job did, so that a test can tell that the hard cases came up.
struct Coverage {
  int64_t reads = 0;
  int64_t gradients = 0;
  int64_t evicted_and_fetched_again = 0;
  int64_t over_budget = 0;
};

// Trains a random model on `world` ranks that each take routes of their own, and fails the current
// test if a weight is ever wrong, the budget is exceeded without need, a gradient is not in the sum
// exactly once, or the ranks deadlock. The same seed gives the same schedule.
void Simulate(int world, uint64_t seed, Backend& backend, Coverage& coverage);

}  // namespace freestep
