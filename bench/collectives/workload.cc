#include "bench/collectives/workload.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

#include "bench/collectives/replay.h"
#include "engine/error.h"

namespace freestep::bench {
namespace {

Workload Plan(const Options& options, int world, Operation operation,
              const std::vector<Replayed>& units) {
  Workload workload{.operation = operation, .dtype = options.dtype, .shapes = {}, .transfers = {}};
  std::mt19937 random(1);
  std::map<Shape, int> known;
  for (const Replayed& unit : units) {
    Shape shape;
    for (const int64_t numel : unit.numels) shape.push_back((numel + world - 1) / world);
    const auto [entry, is_new] = known.try_emplace(shape, known.size());
    if (is_new) workload.shapes.push_back(shape);
    Transfer transfer{entry->second, {}, static_cast<int>(random() % world)};
    for (int rank = 0; rank < world; ++rank) {
      const bool skips = std::bernoulli_distribution(options.divergence)(random);
      const bool recorded = unit.needed.empty() || unit.needed[rank % unit.needed.size()];
      transfer.needed.push_back(recorded && !skips);
    }
    workload.transfers.push_back(std::move(transfer));
    workload.count += CountOf(shape);
  }
  const int64_t per_iteration = options.replays() ? std::ssize(units) : 1;
  if (!options.replays()) workload.count /= std::ssize(units);
  workload.warmup_transfers = options.warmups * per_iteration;
  workload.timed_transfers = options.iterations * per_iteration;
  return workload;
}

std::vector<Replayed> UnitsOf(const Options& options, Operation operation) {
  if (!options.record.empty()) return ReadRecord(options.record, operation, options.dtype);
  std::vector<Replayed> units;
  if (!options.model.empty()) units = ReadModel(options.model);
  for (const int64_t bytes : options.units) {
    units.push_back({{(bytes + SizeOf(options.dtype) - 1) / SizeOf(options.dtype)}});
  }
  if (operation == Operation::kReduceScatter) std::ranges::reverse(units);
  return units;
}

}  // namespace

int64_t CountOf(const Shape& shape) { return std::reduce(shape.begin(), shape.end()); }

std::vector<Workload> PlanWorkloads(const Options& options, int world) {
  std::vector<Workload> workloads;
  for (const Operation operation : options.operations) {
    if (options.replays()) {
      // LoRA and ZeRO-2 record only one of the two.
      const std::vector<Replayed> units = UnitsOf(options, operation);
      if (!units.empty()) workloads.push_back(Plan(options, world, operation, units));
      continue;
    }
    for (int64_t bytes = options.min_bytes; bytes <= options.max_bytes; bytes *= options.factor) {
      const int64_t count = bytes / SizeOf(options.dtype) / world;
      if (count == 0) continue;
      const std::vector units(options.iterations, Replayed{{count * world}});
      workloads.push_back(Plan(options, world, operation, units));
    }
  }
  if (workloads.empty()) {
    throw Error(options.replays() ? "there is no transfer of a known size to replay"
                                  : "no size has one element for each rank");
  }
  return workloads;
}

}  // namespace freestep::bench
