#include "engine/transport/collective/agreement.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "tests/engine/protocol.h"
#include "tests/engine/simulator.h"

namespace freestep::collective {
namespace {

using ::testing::ElementsAre;

// Mostly in order, with layers skipped and repeated.
Step RandomStep(const Plot& plot, Random& random) {
  Step step(random.Between(0, 3));
  for (MicroBatch& batch : step) {
    batch.trains = !random.OneIn(4);
    for (int layer = 0; layer < plot.layers; ++layer) {
      if (random.OneIn(4)) continue;
      batch.route.push_back(random.OneIn(5) ? random.Between(0, plot.layers - 1) : layer);
    }
  }
  return step;
}

class ManyRanks : public ::testing::TestWithParam<int> {};

TEST_P(ManyRanks, NeverDeadlockAndMakeEachTransferOnce) {
  const int world = GetParam();
  for (int seed = 0; seed < std::clamp(4096 / world, 2, 100); ++seed) {
    SCOPED_TRACE(::testing::Message() << "seed " << seed);
    Random random(10'000 * world + seed);
    const Plot plot{random.Between(1, 8), random.Between(0, 6), random.Between(0, 3)};
    std::vector<std::vector<Line>> scripts(world);
    for (std::vector<Line>& script : scripts) {
      const std::vector<Step> steps{RandomStep(plot, random), RandomStep(plot, random)};
      script = WriteScript(plot, steps);
      int64_t gradients = 0;
      for (const Step& step : steps) {
        for (const MicroBatch& batch : step) {
          gradients += batch.trains ? std::ssize(batch.route) : 0;
        }
      }
      ASSERT_EQ(std::ranges::count(script, Line::Kind::kAdd, &Line::kind), gradients);
    }
    ASSERT_EQ(RunProtocol(plot, scripts).size(), 2);
  }
}

INSTANTIATE_TEST_SUITE_P(Ranks, ManyRanks, ::testing::Values(1, 2, 3, 7, 32, 129, 1024),
                         ::testing::PrintToStringParamName());

TEST(Traffic, IsNoMoreThanWithFakeInputsAndThatNoMoreThanStocks) {
  constexpr int kSteps = 4;
  constexpr int kLayerCalls = kSteps * MultimodalJob::kMicroBatches * MultimodalJob::kPlot.layers;
  for (const int world : {2, 5, 24}) {
    const Traffic fake = MultimodalJob{world, 1}.Run(kSteps);
    EXPECT_LE(fake.gathers, 2 * kLayerCalls);
    EXPECT_EQ(fake.reductions, kLayerCalls);
    for (const MultimodalJob& job :
         {MultimodalJob{world, 0.4}, {world, 0.05}, {world, 0.4, true}}) {
      SCOPED_TRACE(::testing::Message()
                   << world << " ranks, " << job.pictures << " " << job.uneven);
      const Traffic traffic = job.Run(kSteps);
      // With equal routes, a second micro-batch starts on layers that all ranks still have.
      EXPECT_LE(traffic.gathers, fake.gathers + int64_t{kSteps} * MultimodalJob::kPlot.resident);
      EXPECT_LE(traffic.gathers, 2 * kLayerCalls);
      EXPECT_LE(traffic.reductions, fake.reductions);
    }
  }
}

Vote At(State state, uint64_t digest, int members, uint64_t route = 0) {
  return {{.state = state, .meeting = {digest, route, members}}, {}, {}, {}};
}

Decision Decide(const std::vector<Vote>& votes) {
  return Agreement(static_cast<int>(votes.size())).Decide(votes);
}

TEST(Agreement, AGroupMeetsWithoutTheOtherRanks) {
  const Decision decision =
      Decide({At(State::kGate, 1, 2), At(State::kFence, 2, 3), At(State::kGate, 1, 2)});
  EXPECT_THAT(decision.released, ElementsAre(true, false, true));
  EXPECT_EQ(decision.outlook, Decision::Outlook::kOpen);
}

TEST(Agreement, NamesEachImpasse) {
  using enum Decision::Outlook;
  const Vote fence = At(State::kFence, 1, 2);
  EXPECT_EQ(Decide({fence, At(State::kGate, 2, 2)}).outlook, kDeadlock);
  EXPECT_EQ(Decide({fence, At(State::kFence, 1, 2, 7)}).outlook, kDiverged);
  EXPECT_EQ(Decide({fence, At(State::kExit, 2, 2)}).outlook, kLeft);
  EXPECT_EQ(Decide({fence, At(State::kExit, 2, 2)}).leaver, 1);
  EXPECT_EQ(Decide({fence, Vote{}}).outlook, kOpen);
  EXPECT_THAT(Decide({fence, At(State::kOptionalGate, 2, 2)}).released, ElementsAre(false, true));
}

TEST(Order, LearnsWhatRunsFirstAndIgnoresContradictions) {
  Order order(4, false);
  for (const auto& [from, to] : {std::pair(0, 1), {2, 3}, {3, 0}, {1, 2}}) order.Learn(from, to);
  EXPECT_THAT((std::array{order.place(2), order.place(3), order.place(0), order.place(1)}),
              ElementsAre(0, 1, 2, 3));
}

}  // namespace
}  // namespace freestep::collective
