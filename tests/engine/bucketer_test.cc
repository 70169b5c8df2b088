#include "engine/gradients/bucketer.h"

#include <gtest/gtest.h>

#include "tests/engine/models.h"

namespace freestep {
namespace {

constexpr int64_t kNoLimit = int64_t{1} << 40;

// One unit of two large parameters, 0 and 1.
Layout Pair() {
  ModelBuilder model;
  const ModuleId layer = model.Module(ModelBuilder::kRoot);
  model.Param(layer, 1 << 20);
  model.Param(layer, 1 << 20);
  return BuildLayout(model.model(), kNoLimit);
}

TEST(Bucketer, SmallGradientsWaitUntilTheBucketIsFull) {
  const Layout layout = BuildLayout(Stack(4, 100), kNoLimit);
  Bucketer bucketer(layout, 250);
  EXPECT_FALSE(bucketer.Count(3));
  EXPECT_FALSE(bucketer.Count(2));
  EXPECT_TRUE(bucketer.Count(1));
  EXPECT_FALSE(bucketer.Count(0));
}

TEST(Bucketer, EachCallOfAUnitCompletesItsOwnBucket) {
  const Layout layout = Pair();
  Bucketer bucketer(layout, kNoLimit);
  for (int call = 0; call < 3; ++call) {
    EXPECT_FALSE(bucketer.Count(1));
    EXPECT_FALSE(bucketer.Count(1));
    EXPECT_TRUE(bucketer.Count(0));
  }
}

TEST(Bucketer, AnUnusedParameterLeavesNoCountBehind) {
  const Layout layout = Pair();
  Bucketer bucketer(layout, kNoLimit);
  EXPECT_FALSE(bucketer.Count(0));
  bucketer.EndBackward();
  EXPECT_FALSE(bucketer.Count(1));
  EXPECT_TRUE(bucketer.Count(0));
}

}  // namespace
}  // namespace freestep
