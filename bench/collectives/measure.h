#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bench/collectives/contender.h"
#include "bench/collectives/job.h"

namespace freestep::bench {

// By the formulas of nccl-tests.
struct Row {
  Operation operation;
  std::string transport;
  int64_t bytes = 0;   // of the whole, in one iteration
  int64_t count = 0;   // of elements on one rank
  double seconds = 0;  // of one iteration, on the slowest rank
  double algbw = 0;    // in GB/s
  double busbw = 0;
  std::optional<int64_t> wrong;  // elements, on all ranks
};

// Collective. A row for each contender that supports the workload.
std::vector<Row> Measure(const Options& options, Job& job, const Workload& workload,
                         const std::vector<std::unique_ptr<Contender>>& contenders);

}  // namespace freestep::bench
