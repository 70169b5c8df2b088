// What one row of the benchmark transfers.
#pragma once

#include <cstdint>
#include <vector>

#include "bench/collectives/options.h"

namespace freestep::bench {

// The elements of each of a unit's parameters on one rank.
using Shape = std::vector<int64_t>;

int64_t CountOf(const Shape& shape);

struct Transfer {
  int shape = 0;
  std::vector<bool> needed;  // by rank
  int late_rank = 0;
};

// A *pass* makes each transfer once, in order.
struct Workload {
  Operation operation = Operation::kAllGather;
  DType dtype = DType::kFloat32;
  std::vector<Shape> shapes;  // transfers of one shape share their memory
  std::vector<Transfer> transfers;
  // A sweep's iteration is a transfer, and a replay's a pass.
  int64_t warmup_transfers = 0;
  int64_t timed_transfers = 0;
  int64_t count = 0;  // of elements on one rank, in one iteration
};

// The same on every rank. Throws Error if what is to be replayed cannot be read.
std::vector<Workload> PlanWorkloads(const Options& options, int world);

}  // namespace freestep::bench
