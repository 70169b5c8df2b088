// The start-up probe, and machines that lack something.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "engine/transport/peer_probe.h"
#include "tests/cuda/cuda_rank.h"
#include "tests/engine/simulation.h"

namespace freestep {
namespace {

using fake::Hardware;
using fake::PeerAccess;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::StartsWith;

constexpr int64_t kMiB = 1 << 20;

// For each rank, the name of its transport or else its error. `then` may use the transport.
std::vector<std::string> Outcomes(
    const Hardware& hardware, const std::vector<std::optional<Placement>>& wanted,
    const std::function<void(Transport&)>& then = [](Transport&) {}) {
  const int world = static_cast<int>(wanted.size());
  std::vector<std::string> outcomes(world);
  FakeCluster cluster(world, hardware, std::nullopt);
  SimulateGroup(
      world, 1, cluster, [&](SimulatedRank& self, const std::shared_ptr<PeerGroup>& group) {
        std::string& outcome = outcomes[group->rank()];
        try {
          const auto transport = ConnectPeers(group, self.device(), self, wanted[group->rank()]);
          EXPECT_EQ(static_cast<CudaRank&>(self).gpu().allocated_bytes(), 0);
          outcome = transport->name();
          then(*transport);
        } catch (const Error& error) {
          outcome = error.what();
        }
      });
  return outcomes;
}

const std::vector<std::optional<Placement>> kAuto(3);
const std::vector<std::optional<Placement>> kDevice(2, Placement::kDevice);
const std::vector<std::optional<Placement>> kHost(2, Placement::kHost);

auto OnHostBecause(const std::string& cause) {
  return Each(AllOf(StartsWith("peer (pinned host memory: "), HasSubstr(cause)));
}

TEST(Probe, ChoosesGpuMemoryUnlessToldOtherwise) {
  EXPECT_THAT(Outcomes({}, kAuto), Each("peer (GPU memory)"));
  EXPECT_THAT(Outcomes({}, kHost), Each("peer (pinned host memory)"));
}

TEST(Probe, TurnsToHostMemoryAndSaysWhy) {
  EXPECT_THAT(Outcomes({.peer_access = PeerAccess::kRefused}, kAuto),
              OnHostBecause("GPU 0 has no peer access to GPU 1"));
  EXPECT_THAT(Outcomes({.peer_access = PeerAccess::kRefusedAndHidden}, kAuto),
              OnHostBecause("cannot map another rank's GPU memory"));
  EXPECT_THAT(Outcomes({.peer_access = PeerAccess::kGarbled}, kAuto),
              OnHostBecause("fetched from rank 1 is not what that rank wrote"));
  EXPECT_THAT(Outcomes({.name = "NVIDIA GeForce RTX 4090", .driver = 12020}, kAuto),
              OnHostBecause("drivers before 550"));
}

TEST(Probe, HonoursNcclsSwitchUnlessThePlacementIsSet) {
  // NOLINTBEGIN(concurrency-mt-unsafe)
  setenv("NCCL_P2P_DISABLE", "1", 1);
  const absl::Cleanup restore = [] { unsetenv("NCCL_P2P_DISABLE"); };
  // NOLINTEND(concurrency-mt-unsafe)
  EXPECT_THAT(Outcomes({}, kAuto), OnHostBecause("NCCL_P2P_DISABLE"));
  EXPECT_THAT(Outcomes({}, kDevice), Each("peer (GPU memory)"));
}

TEST(Probe, APlacementThatWasAskedForIsNeverReplaced) {
  EXPECT_THAT(Outcomes({.peer_access = PeerAccess::kGarbled}, kDevice),
              Each(HasSubstr(R"("placement" is "device", but on rank 0, what was fetched)")));
  EXPECT_THAT(Outcomes({}, {Placement::kHost, std::nullopt}),
              Each(AllOf(HasSubstr("with placement host"), HasSubstr("with placement auto"))));
}

TEST(Probe, AJobTrainsOnWhatItChose) {
  Coverage coverage;
  FakeCluster cluster(3, {.peer_access = PeerAccess::kRefused}, std::nullopt);
  Simulate(3, 7, cluster, coverage);
  EXPECT_GT(coverage.gradients, 0);
}

auto SumsOf(int64_t bytes) {
  return [bytes](Transport& transport) { transport.AllocateSums({bytes}, {"the set-up"}); };
}

TEST(TooLittleMemory, OnTheGpu) {
  EXPECT_THAT(Outcomes({.gpu_bytes = 10 * kMiB}, kDevice, SumsOf(12 * kMiB)),
              Each(HasSubstr("on rank 0, cannot allocate 12 MiB on GPU 0, which has 10 MiB free")));
}

TEST(TooLittleMemory, OnTheHost) {
  EXPECT_THAT(Outcomes({}, kHost, SumsOf(kMiB << 30)),
              Each(::testing::ContainsRegex("needs 2147483648 MiB of pinned host memory, but only "
                                            "[0-9]+ MiB are available")));
}

TEST(TooLittleMemory, ToLock) {
  EXPECT_THAT(Outcomes({.lockable_bytes = 5 * kMiB}, kHost, SumsOf(3 * kMiB)),
              Each(AllOf(HasSubstr("cannot lock 3 MiB"), HasSubstr("ulimit -l is "))));
}

}  // namespace
}  // namespace freestep
