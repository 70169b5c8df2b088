#include "engine/coordinator/replica.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "tests/engine/host_cluster.h"

namespace freestep {
namespace {

TEST(Replica, EveryRankGetsEveryRangeOfEveryStep) {
  constexpr int64_t kRange = 3;
  for (int seed = 0; seed < 100; ++seed) {
    const int world = 1 + seed % 5;
    HostCluster cluster;
    SimulateRanks(world, seed, cluster, [&](SimulatedRank& self, Transport& transport) {
      Replica replica(kRange, "a", transport);
      std::byte* flat = replica.buffer().get();
      for (int64_t step = 0; step < 3; ++step) {
        const auto value = [step](int64_t rank) {
          return static_cast<std::byte>(10 * step + rank);
        };
        const int rank = transport.rank();
        self.Compute({}, [=] { std::fill_n(flat + rank * kRange, kRange, value(rank)); });
        replica.Publish();
        for (int64_t at = 0; at < world * kRange; ++at) EXPECT_EQ(flat[at], value(at / kRange));
        self.Yield();
      }
    });
  }
}

}  // namespace
}  // namespace freestep
