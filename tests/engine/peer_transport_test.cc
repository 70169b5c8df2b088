// The transport on real threads, with real races.
#include "engine/transport/peer_transport.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/stat.h>

#include <algorithm>
#include <latch>

#include "engine/device/host_device.h"
#include "engine/error.h"
#include "tests/engine/local_job.h"

namespace freestep {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr Seconds kPatient(300);

struct Rank {
  Rank(int rank, const PeerGroup::AllGather& all_gather, Seconds timeout = kPatient)
      : transport(PeerGroup::Join(rank, all_gather, scheduler, timeout), device, scheduler,
                  Placement::kHost) {}

  ThreadScheduler scheduler{0};
  HostDevice device{scheduler};
  PeerTransport transport;
};

std::span<float> Floats(std::byte* data, int64_t count) {
  return {reinterpret_cast<float*>(data), static_cast<size_t>(count)};
}

class PeerTransportOn : public ::testing::TestWithParam<std::tuple<int, int64_t>> {};

TEST_P(PeerTransportOn, ConcurrentAddsAllLand) {
  const int world = std::get<0>(GetParam());
  const int64_t count = std::get<1>(GetParam());
  OnEachRank(world, [&](int rank, const auto& all_gather) {
    Rank self(rank, all_gather);
    const auto region = self.transport.AllocateSums({count * 4}, {"set-up"});
    const std::vector<float> ones(count, 1);
    std::vector<Contribution> bucket;
    for (int owner = 0; owner < world; ++owner) {
      const auto* from = reinterpret_cast<const std::byte*>(ones.data());
      bucket.push_back({owner, 0, from, DType::kFloat32, 2, count});
    }
    // Each rank adds a different number of times.
    for (int add = 0; add < 10 * (rank + 1); ++add) self.transport.Add(*region, 0, bucket, "");
    self.transport.Fence({"the step"});
    EXPECT_EQ(std::ranges::count(Floats(region->local(), count), 10 * world * (world + 1)), count);
  });
}

INSTANTIATE_TEST_SUITE_P(WorldsAndLengths, PeerTransportOn,
                         ::testing::Combine(::testing::Values(1, 2, 5),
                                            ::testing::Values(0, 1, 17, 100'003)));

TEST(PeerTransport, ARankThatHasGoneIsNamedAndItsMemoryStaysReadable) {
  OnEachRank(3, [](int rank, const auto& all_gather) {
    Rank self(rank, all_gather);
    const auto region = self.transport.AllocateShards({4, 12}, {"set-up"});
    Floats(region->local(), 1)[0] = static_cast<float>(rank);
    self.transport.Fence({"publishing"});
    if (rank == 2) return;
    EXPECT_THAT([&] { self.transport.Fence({"the step"}); },
                ThrowsMessage<Error>(AllOf(HasSubstr("rank 2 exited"), HasSubstr("the step"))));
    EXPECT_THROW(self.transport.Fence({"the next step"}), Error);
    const Buffer copy = self.device.Allocate(4);
    self.transport.Fetch(*region, {"", 8, 4, {{2, 0, 0, 4}}}, copy.get())->Wait();
    EXPECT_THAT(Floats(copy.get(), 1)[0], 2);
  });
}

TEST(PeerTransport, RanksThatMeetForDifferentThingsAreAllTold) {
  OnEachRank(3, [](int rank, const auto& all_gather) {
    Rank self(rank, all_gather);
    EXPECT_THAT([&] { self.transport.Fence({rank == 2 ? "a load" : "the step"}); },
                ThrowsMessage<Error>(HasSubstr("rank 0 is at the step, but rank 2 is at a load")));
  });
}

TEST(PeerTransport, RegionsOfDifferentSizesAreRefused) {
  OnEachRank(2, [](int rank, const auto& all_gather) {
    Rank self(rank, all_gather);
    EXPECT_THAT([&] { self.transport.AllocateSums({100 + rank}, {"set-up"}); },
                ThrowsMessage<Error>(HasSubstr("different parameters")));
  });
}

// A clock on which an hour passes with each look, once it is started.
struct RacingClock : ThreadScheduler {
  RacingClock() : ThreadScheduler(0) {}
  Seconds Elapsed() override { return now += pace; }
  Seconds now{0};
  Seconds pace{0};
};

TEST(PeerGroup, WaitsForALiveRankEndAtTheTimeout) {
  std::latch locked(1);
  std::latch given_up(1);
  OnEachRank(2, [&](int rank, const auto& all_gather) {
    RacingClock clock;
    const auto group = PeerGroup::Join(rank, all_gather, clock, kPatient);
    if (rank == 1) {
      group->WithLock(0, [&] {
        locked.count_down();
        given_up.wait();
      });
      return;
    }
    locked.wait();
    clock.pace = Seconds(3600);
    EXPECT_THAT([&] { group->WithLock(0, [] {}); },
                ThrowsMessage<Error>(HasSubstr("rank 1 has been adding one bucket for 300 s")));
    EXPECT_THAT([&] { group->Fence({"the step"}); },
                ThrowsMessage<Error>(HasSubstr("waited 300 s at the step for rank 1")));
    given_up.count_down();
  });
}

TEST(PeerGroup, OneRanksErrorReachesAllAndLeavesThemInStep) {
  OnEachRank(3, [](int rank, const auto& all_gather) {
    ThreadScheduler scheduler(0);
    const auto group = PeerGroup::Join(rank, all_gather, scheduler, kPatient);
    const auto fail_on_one = [rank] {
      if (rank == 1) throw Error("no room");
    };
    EXPECT_THAT([&] { group->Agree({"a trial"}, fail_on_one); },
                ThrowsMessage<SharedError>(::testing::StrEq("freestep: on rank 1, no room")));
    EXPECT_THAT(group->Exchange({"names"}, [rank] { return std::string(rank, 'x'); }),
                ::testing::ElementsAre("", "x", "xx"));
  });
}

TEST(PeerGroup, ARankThatLeavesCountsAsGoneButStaysForTheOthers) {
  std::atomic<bool> told = false;
  OnEachRank(2, [&](int rank, const auto& all_gather) {
    ThreadScheduler scheduler(0);
    const auto group = PeerGroup::Join(rank, all_gather, scheduler, kPatient);
    if (rank == 0) {
      EXPECT_THAT([&] { group->Fence({"the step"}); },
                  ThrowsMessage<Error>(HasSubstr("rank 1 exited")));
      told = true;
    }
    group->Leave();
    EXPECT_TRUE(told);
  });
}

TEST(PeerGroup, RanksOnAnotherHostAreRefused) {
  ThreadScheduler scheduler(0);
  const auto all_gather = [](const std::string& own) {
    return std::vector{own, own + "elsewhere"};
  };
  EXPECT_THAT([&] { PeerGroup::Join(0, all_gather, scheduler, kPatient); },
              ThrowsMessage<Error>(HasSubstr("different hosts")));
}

TEST(SharedMemory, HasNoNameAndBelongsToItsUserAlone) {
  const auto memory = SharedMemory::Create(100);
  struct stat file{};
  ASSERT_EQ(fstat(static_cast<int>(memory->handle().descriptor), &file), 0);
  EXPECT_EQ(file.st_nlink, 0);
  EXPECT_EQ(file.st_mode & (S_IRWXG | S_IRWXO), 0);
}

TEST(SharedMemory, AReusedDescriptorIsNotMistakenForTheOriginal) {
  auto memory = SharedMemory::Create(100);
  const auto mapping = SharedMemory::Open(memory->handle());
  EXPECT_TRUE(mapping->CreatorPresent());
  memory = nullptr;
  memory = SharedMemory::Create(100);
  ASSERT_EQ(memory->handle().descriptor, mapping->handle().descriptor);
  EXPECT_FALSE(mapping->CreatorPresent());
  EXPECT_THROW(SharedMemory::Open(mapping->handle()), Error);
}

}  // namespace
}  // namespace freestep
