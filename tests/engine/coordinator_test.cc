#include "engine/coordinator/coordinator.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>

#include "tests/engine/models.h"

namespace freestep {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

constexpr int kLayers = 10;
constexpr int64_t kLayer = 100;

Action Fetch(UnitId unit) { return {Action::Kind::kFetch, unit}; }
Action Evict(UnitId unit) { return {Action::Kind::kEvict, unit}; }

struct LoneRank {
  explicit LoneRank(int layers_of_room, int layers_ahead = 0)
      : LoneRank(Budget{layers_of_room * kLayer, layers_ahead * kLayer}) {}
  explicit LoneRank(Budget budget)
      : coordinator(layout, budget, [this](UnitId unit) { return referenced.contains(unit); }) {}

  std::vector<Action> Use(BlockId block) {
    std::vector<Action> actions = coordinator.Acquire(block);
    coordinator.Release(block);
    return actions;
  }

  // Returns how many layers were fetched.
  int64_t Run(Pass pass, int from = 0) {
    const int64_t before = coordinator.stats().fetched;
    coordinator.BeginPass(pass);
    for (int at = from; at < kLayers; ++at) Use(pass == Pass::kBackward ? kLayers - 1 - at : at);
    return (coordinator.stats().fetched - before) / kLayer;
  }

  int64_t Train() {
    const int64_t forward = Run(Pass::kForward);
    return forward + Run(Pass::kBackward);
  }

  Layout layout = BuildLayout(Stack(kLayers, kLayer), 1000 * kLayer);
  std::set<UnitId> referenced;
  Coordinator coordinator;
};

TEST(Coordinator, AModelThatFitsIsFetchedOnce) {
  LoneRank rank(kLayers);
  EXPECT_EQ(rank.Train(), kLayers);
  EXPECT_EQ(rank.Train(), 0);
}

TEST(Coordinator, TrainingKeepsTheLayersAtWhichItTurnsAround) {
  LoneRank rank(4);
  rank.Train();
  const int64_t misses = rank.coordinator.stats().misses;
  EXPECT_EQ(rank.Train(), 2 * (kLayers - 4));
  EXPECT_EQ(rank.coordinator.stats().misses, misses);
  EXPECT_EQ(rank.coordinator.stats().peak_resident, 4 * kLayer);
}

TEST(Coordinator, DecodingKeepsPartOfTheModelAcrossTokens) {
  LoneRank rank(6);
  rank.Run(Pass::kInference);
  // Evicting the oldest would fetch all ten layers for each token.
  for (int token = 0; token < 20; ++token) EXPECT_LE(rank.Run(Pass::kInference), 6);
}

TEST(Coordinator, WithoutPrefetchesDecodingPassesLayersThroughOnePlace) {
  LoneRank rank(Budget{4 * kLayer, std::nullopt});
  rank.Run(Pass::kInference);
  rank.coordinator.BeginPass(Pass::kInference);
  for (BlockId block = 0; block < 3; ++block) EXPECT_THAT(rank.Use(block), IsEmpty());
  rank.Use(3);
  EXPECT_THAT(rank.Use(4), ElementsAre(Evict(3), Fetch(4)));
  EXPECT_THAT(rank.Use(5), ElementsAre(Evict(4), Fetch(5)));
}

TEST(Coordinator, DecodingGivesUpWhatOnlyThePromptNeeded) {
  LoneRank rank(6);
  rank.Run(Pass::kInference);
  for (int token = 0; token < 3; ++token) rank.Run(Pass::kInference, 4);
  EXPECT_EQ(rank.Run(Pass::kInference, 4), 0);
}

TEST(Coordinator, LooksAheadAsFarAsTheWindowAndTheBudgetAllow) {
  for (const auto& [room, window, expected] : {std::tuple{8, 3, 3}, {3, 5, 2}, {0, 5, 1}}) {
    LoneRank rank(room, window);
    rank.Run(Pass::kForward);
    rank.Run(Pass::kBackward);
    for (UnitId unit = 0; unit < kLayers; ++unit) rank.coordinator.Drop(unit);
    rank.coordinator.BeginPass(Pass::kForward);
    EXPECT_EQ(rank.Use(0).size(), 1 + expected);
  }
}

TEST(Coordinator, AWrongGuessCostsOneTransfer) {
  LoneRank rank(0);
  rank.Train();
  rank.coordinator.BeginPass(Pass::kForward);
  EXPECT_THAT(rank.Use(0), ElementsAre(Fetch(1)));
  EXPECT_THAT(rank.Use(5), ElementsAre(Evict(1), Evict(0), Fetch(5), Fetch(6)));
}

TEST(Coordinator, ExceedsTheBudgetRatherThanEvictUnderAReference) {
  LoneRank rank(1);
  rank.Use(0);
  rank.referenced = {0};
  EXPECT_THAT(rank.Use(1), ElementsAre(Fetch(1)));
  EXPECT_EQ(rank.coordinator.stats().over_budget, 1);
  rank.referenced = {};
  EXPECT_THAT(rank.Use(2), ElementsAre(Evict(0), Evict(1), Fetch(2)));
}

TEST(Coordinator, AWriteDropsOnlyItsUnitsAndRestoresThoseInUse) {
  LoneRank rank(kLayers);
  rank.Run(Pass::kForward);
  rank.coordinator.Acquire(3);
  EXPECT_THAT(rank.coordinator.Drop(3), ElementsAre(Evict(3)));
  EXPECT_THAT(rank.coordinator.Drop(4), ElementsAre(Evict(4)));
  EXPECT_THAT(rank.coordinator.Restore(), ElementsAre(Fetch(3)));
  EXPECT_THAT(rank.Use(7), IsEmpty());
}

}  // namespace
}  // namespace freestep
