#include "engine/gradients/bucketer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/engine/models.h"

namespace freestep {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

constexpr int64_t kNoLimit = int64_t{1} << 40;
constexpr int64_t kLarge = 1 << 20;

// Layers of two parameters each.
Layout Pairs(int layers, int64_t numel) {
  ModelBuilder model;
  const ModuleId list = model.Module(ModelBuilder::kRoot, ModuleKind::kList);
  for (int count = 0; count < layers; ++count) {
    const ModuleId layer = model.Module(list);
    model.Param(layer, numel);
    model.Param(layer, numel);
  }
  return BuildLayout(model.model(), kNoLimit);
}

Bucketer OfAll(const Layout& layout, int64_t limit) {
  Stripes sums(1);
  for (ParamId param = 0; param < std::ssize(layout.places); ++param) sums.Append(param, 1, 4);
  return {layout, sums, limit};
}

TEST(Bucketer, SmallLayersShareABucketUpToTheLimit) {
  const Layout layout = BuildLayout(Stack(4, 100), kNoLimit);
  Bucketer bucketer = OfAll(layout, 250);
  EXPECT_THAT(bucketer.params(0), ElementsAre(0, 1, 2));
  EXPECT_THAT(bucketer.Count(3), ElementsAre(1));
  bucketer.Empty(1);
  EXPECT_THAT(bucketer.Count(2), IsEmpty());
  EXPECT_THAT(bucketer.Count(1), IsEmpty());
  EXPECT_THAT(bucketer.Count(0), ElementsAre(0));
}

TEST(Bucketer, EachCallOfALargeLayerCompletesItsOwnBucket) {
  const Layout layout = Pairs(2, kLarge);
  Bucketer bucketer = OfAll(layout, kNoLimit);
  for (int call = 0; call < 3; ++call) {
    EXPECT_FALSE(bucketer.Holds(1));
    EXPECT_THAT(bucketer.Count(1), IsEmpty());
    EXPECT_TRUE(bucketer.Holds(1));
    EXPECT_THAT(bucketer.Count(0), ElementsAre(0));
    bucketer.Empty(0);
  }
}

TEST(Bucketer, BucketsWithUnusedParametersHoldNoMoreThanTheLimit) {
  const Layout layout = Pairs(4, kLarge);
  Bucketer bucketer = OfAll(layout, 2 * kLarge);
  for (const ParamId param : {7, 5, 3}) EXPECT_THAT(bucketer.Count(param), IsEmpty());
  EXPECT_THAT(bucketer.Count(1), ElementsAre(3));
  bucketer.Empty(3);
  EXPECT_THAT(bucketer.Open(), ElementsAre(2, 1, 0));
}

}  // namespace
}  // namespace freestep
