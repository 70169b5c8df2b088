#include "engine/layout/units.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/engine/models.h"

namespace freestep {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

constexpr ModuleId kRoot = ModelBuilder::kRoot;
constexpr int64_t kAmple = int64_t{1} << 40;

std::vector<ModuleId> SiteModules(const Layout& layout) {
  std::vector<ModuleId> modules;
  modules.reserve(layout.sites.size());
  for (const Site& site : layout.sites) modules.push_back(site.module);
  return modules;
}

struct TwoLayers : ModelBuilder {
  ModuleId list = Module(kRoot, ModuleKind::kList);
  ModuleId first = Module(list);
  ModuleId second = Module(list);
  ParamId attention = Linear(first, 100);
  ParamId mlp = Linear(first, 301);
  ParamId other = Linear(second, 400);
};

TEST(Units, ALayerIsOneUnitAndItsModulesAreNoSites) {
  const TwoLayers model;
  const Layout layout = BuildLayout(model.model(), kAmple);
  EXPECT_THAT(layout.units[layout.places[model.mlp].unit].params,
              ElementsAre(model.attention, model.mlp));
  EXPECT_NE(layout.BlockOf(model.mlp), layout.BlockOf(model.other));
  EXPECT_THAT(SiteModules(layout), ElementsAre(kRoot, model.first, model.second));
  EXPECT_EQ(layout.places[model.mlp].offset, 448);
}

TEST(Units, ALayerIsSplitIfTwoDoNotFitTheBudget) {
  const TwoLayers model;
  const Layout layout = BuildLayout(model.model(), 800);
  EXPECT_NE(layout.BlockOf(model.attention), layout.BlockOf(model.mlp));
}

TEST(Units, FrozenWeightsAndOtherDtypesAreUnitsOfTheSameBlock) {
  TwoLayers model;
  model.info(model.attention).trainable = false;
  model.info(model.Linear(model.first, 8)).dtype = "bfloat16";
  const Layout layout = BuildLayout(model.model(), kAmple);
  EXPECT_EQ(layout.blocks[layout.BlockOf(model.mlp)].units.size(), 3);
}

TEST(Units, ExpertsAreFetchedOneByOneUnlessTheirModuleIsALeaf) {
  for (const ModuleKind kind : {ModuleKind::kPlain, ModuleKind::kLeaf}) {
    TwoLayers model;
    const ModuleId experts = model.Module(model.Module(model.first, kind), ModuleKind::kList);
    const ParamId first = model.Linear(experts, 10);
    ParamId last = first;
    for (int more = 0; more < 7; ++more) last = model.Linear(experts, 10);
    const Layout layout = BuildLayout(model.model(), kAmple);
    EXPECT_EQ(layout.BlockOf(first) == layout.BlockOf(last), kind == ModuleKind::kLeaf);
  }
}

TEST(Units, ATiedParameterIsABlockThatBothUsersHold) {
  TwoLayers model;
  model.Tie(model.second, model.attention);
  const Layout layout = BuildLayout(model.model(), kAmple);
  const BlockId tied = layout.BlockOf(model.attention);
  EXPECT_THAT(layout.sites[1].blocks, ElementsAre(tied, layout.BlockOf(model.mlp)));
  EXPECT_THAT(layout.sites[2].blocks, ElementsAre(tied, layout.BlockOf(model.other)));
}

TEST(Units, PersistentParametersOfAllLayersShareABlock) {
  TwoLayers model;
  const ParamId norm = model.Linear(model.first, 4);
  const ParamId bias = model.Linear(model.second, 4);
  model.info(norm).persistent = model.info(bias).persistent = true;
  const Layout layout = BuildLayout(model.model(), kAmple);
  EXPECT_EQ(layout.BlockOf(norm), layout.BlockOf(bias));
  EXPECT_TRUE(layout.blocks[layout.BlockOf(norm)].persistent);
  EXPECT_FALSE(layout.blocks[layout.BlockOf(model.mlp)].persistent);
}

TEST(Units, EachParameterOfABareListIsFetchedOnItsOwnUse) {
  ModelBuilder model;
  const ModuleId list = model.Module(kRoot, ModuleKind::kList);
  const ParamId first = model.Param(list, 10);
  const ParamId second = model.Param(list, 10);
  const Layout layout = BuildLayout(model.model(), kAmple);
  EXPECT_NE(layout.BlockOf(first), layout.BlockOf(second));
  EXPECT_THAT(layout.sites[0].blocks, IsEmpty());
}

}  // namespace
}  // namespace freestep
