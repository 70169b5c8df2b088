#include "engine/gradients/sum_plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/engine/models.h"

namespace freestep {
namespace {

using ::testing::ElementsAre;

TEST(SumPlan, OnlyASmallTrainableSetIsSummedLocally) {
  const auto summing = [](int64_t frozen, int64_t trainable) {
    ModelBuilder model;
    model.info(model.Linear(ModelBuilder::kRoot, frozen)).trainable = false;
    model.Linear(ModelBuilder::kRoot, trainable);
    return ChooseSumming(model.model());
  };
  EXPECT_EQ(summing(7'000'000'000, 40'000'000), Summing::kLocally);
  EXPECT_EQ(summing(100'000'000, 40'000'000), Summing::kAtOwners);
  EXPECT_EQ(summing(70'000'000'000, 1'000'000'000), Summing::kAtOwners);
}

TEST(SumPlan, StripedSumsAreThePartitionItself) {
  const SumPlan plan = PlanStriped(Stack(2, 5), {1, 0}, Summing::kAtOwners, 1, 2);
  EXPECT_TRUE(plan.in_place);
  EXPECT_EQ(plan.partition_numel, 6);
  EXPECT_EQ(plan.stripes.bytes(), 24);
  EXPECT_EQ(plan.stripes.offset(0), 12);
}

TEST(SumPlan, LocalSumsAreNotThePartition) {
  const SumPlan plan = PlanStriped(Stack(2, 5), {0, 1}, Summing::kLocally, 1, 2);
  EXPECT_THAT(plan.collect, ElementsAre(Segment{1, 0, 0, 24}));
  EXPECT_FALSE(plan.in_place);
}

TEST(SumPlan, AFlatRangeIsCollectedFromEveryOwnersStripes) {
  // Rank 1's range of 12 elements starts just after the first element of the second parameter.
  const SumPlan plan = PlanFlat(Stack(2, 5), {{{0, 1}, {0, 5}, 6}}, Summing::kAtOwners, 1, 2);
  EXPECT_THAT(plan.collect, ElementsAre(Segment{0, 16, 0, 8}, Segment{1, 12, 8, 8}));
}

}  // namespace
}  // namespace freestep
