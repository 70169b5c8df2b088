// Where gradients are summed during a step, and how the sums reach the optimizer.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/layout/model.h"
#include "engine/layout/stripes.h"

namespace freestep {

// ZeRO-2's split: a group of parameters is laid out flat, and cut into one equal range a rank.
struct FlatGroup {
  std::vector<ParamId> params;
  std::vector<int64_t> offsets;  // of each parameter in the flat group, in elements
  int64_t partition = 0;         // elements of each rank's range
};

enum class Summing : uint8_t {
  kAtOwners,  // each sender adds into the owners' stripes, in order of arrival
  kLocally,   // each rank has sums of its own, which the owners add up once, in order of rank
};

// A rank's *partition* is the fp32 gradient that its optimizer reads, padding included.
struct SumPlan {
  Summing summing;
  Stripes stripes;
  int64_t partition_numel = 0;
  // True if this rank's sums are its partition as they lie. Otherwise `collect` brings them there.
  bool in_place = false;
  std::vector<Segment> collect;  // from the stripes of their owners
  bool fp32_only = false;        // as in SumSpec
  bool offload = false;          // the optimizer reads the partition on the host
};

// Locally, if a full fp32 gradient on every rank is small beside the model, as with LoRA.
Summing ChooseSumming(const Model& model);

// The partition is this rank's shard of each parameter in `order`, back to back: ZeRO-3.
SumPlan PlanStriped(const Model& model, const std::vector<ParamId>& order, Summing summing,
                    int rank, int world);

// The partition is this rank's range of each group, back to back: ZeRO-2. The sums are striped all
// the same, or the senders of one layer's gradients would all meet at one owner.
SumPlan PlanFlat(const Model& model, const std::vector<FlatGroup>& groups, Summing summing,
                 int rank, int world);

}  // namespace freestep
