#include "tests/engine/simulation.h"

#include <gtest/gtest.h>

#include "tests/engine/host_cluster.h"
#include "tests/engine/local_job.h"
#include "tests/engine/network.h"
#include "tests/engine/simulator.h"

namespace freestep {
namespace {

class DivergentJobs : public ::testing::TestWithParam<int> {};

TEST_P(DivergentJobs, NeverDeadlockHoldTheBudgetAndAddEachGradientOnce) {
  const int world = GetParam();
  Coverage coverage;
  // 3,400 schedules in all, and the same effort for each size.
  for (int job = 0; job < 1008 / world && !HasFailure(); ++job) {
    HostCluster cluster;
    Simulate(world, 10'000 * world + job, cluster, coverage);
  }
  EXPECT_GT(coverage.reads, 10'000);
  EXPECT_GT(coverage.gradients, 10'000);
  EXPECT_GT(coverage.evicted_and_fetched_again, 1000);
  EXPECT_GT(coverage.over_budget, 100);
}

TEST_P(DivergentJobs, DoTheSameOnTheCollectiveTransport) {
  const int world = GetParam();
  Coverage coverage;
  for (int job = 0; job < 1 + 200 / (world * world) && !HasFailure(); ++job) {
    HostsOnANetwork cluster(world, job);
    Simulate(world, 10'000 * world + job, cluster, coverage);
  }
  EXPECT_GT(coverage.gradients, 100);
  EXPECT_GT(coverage.evicted_and_fetched_again, 10);
}

INSTANTIATE_TEST_SUITE_P(Ranks, DivergentJobs, ::testing::Range(1, 17),
                         ::testing::PrintToStringParamName());

TEST(Simulator, ReportsADeadlock) {
  Simulator simulator(2, 0);
  const std::atomic<uint32_t> never_changed = 0;
  OnEachRank(2, [&](int rank, const auto& /*all_gather*/) {
    simulator.Start(rank);
    EXPECT_THROW(simulator.Sleep(rank, never_changed, 0), std::logic_error);
    simulator.Finish(rank);
  });
}

}  // namespace
}  // namespace freestep
