#include "engine/gradients/sum_plan.h"

#include <algorithm>
#include <utility>

namespace freestep {
namespace {

constexpr int64_t kSumBytes = sizeof(float);

}  // namespace

Summing ChooseSumming(const Model& model) {
  constexpr int64_t kLargestShare = 16;
  constexpr int64_t kMostBytes = int64_t{256} << 20;
  int64_t total = 0;
  int64_t trainable = 0;
  for (const ParamInfo& param : model.params) {
    total += param.numel;
    if (param.trainable) trainable += param.numel;
  }
  const bool small = trainable * kLargestShare <= total && trainable * kSumBytes <= kMostBytes;
  return small ? Summing::kLocally : Summing::kAtOwners;
}

SumPlan PlanStriped(const Model& model, const std::vector<ParamId>& order, Summing summing,
                    int rank, int world) {
  Stripes stripes(world);
  for (const ParamId param : order) stripes.Append(param, model.params[param].numel, kSumBytes);
  const int64_t bytes = stripes.bytes();
  return {.summing = summing,
          .stripes = std::move(stripes),
          .partition_numel = bytes / kSumBytes,
          .in_place = summing == Summing::kAtOwners,
          .collect = {{rank, 0, 0, bytes}}};
}

SumPlan PlanFlat(const Model& model, const std::vector<FlatGroup>& groups, Summing summing,
                 int rank, int world) {
  SumPlan plan{.summing = summing, .stripes = Stripes(world), .collect = {}};
  for (const FlatGroup& group : groups) {
    for (size_t index = 0; index < group.params.size(); ++index) {
      const ParamId param = group.params[index];
      const int64_t numel = model.params[param].numel;
      plan.stripes.Append(param, numel, kSumBytes);
      // Where this rank's range starts, counted from the parameter's first element.
      const int64_t start = rank * group.partition - group.offsets[index];
      const int64_t begin = std::max<int64_t>(start, 0);
      plan.stripes.AppendSegments(param, begin, std::min(start + group.partition, numel),
                                  (plan.partition_numel + begin - start) * kSumBytes, plan.collect);
    }
    plan.partition_numel += group.partition;
  }
  return plan;
}

}  // namespace freestep
