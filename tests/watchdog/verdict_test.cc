// Random programs with faults, against the truth that running them to the end gives.
#include "engine/watchdog/verdict.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "tests/engine/simulator.h"

namespace freestep::watchdog {
namespace {

using ::testing::HasSubstr;

struct Instruction {
  enum class Kind : uint8_t { kLaunch, kWait, kCrash };
  Kind kind = Kind::kLaunch;
  int group = 0;
};
using Kind = Instruction::Kind;

// Group 0 is the whole job. A wait is for the rank's latest call on its group.
class Execution {
 public:
  explicit Execution(Random& random) : random_(random), programs_(random.Between(2, 8)) {
    const int world = static_cast<int>(programs_.size());
    for (int group = 0; group < 4; ++group) {
      std::vector<int>& members = groups_.emplace_back();
      for (int rank = 0; rank < world; ++rank) {
        if (group == 0 || rank == group % world || random.OneIn(2)) members.push_back(rank);
      }
    }
    for (int rank = 0; rank < world; ++rank) {
      Snapshot& state = ranks.emplace_back();
      state.rank = rank;
      state.world = world;
      for (int group = 0; group < 4; ++group) {
        state.channels.push_back(
            {std::to_string(group), FormatRanks(groups_[group]), group == 0, false, false, 0, {}});
      }
    }
    // A valid program has one order of calls. A rank waits at once, or with a later call.
    for (int call = random.Between(1, 12); call > 0; --call) {
      const int group = random.Between(0, 3);
      for (const int rank : groups_[group]) {
        std::vector<Instruction>& program = programs_[rank];
        program.push_back({Kind::kLaunch, group});
        if (!random.OneIn(4)) program.push_back({Kind::kWait, group});
      }
    }
    for (int faults = random.Between(0, 2); faults > 0; --faults) Inject();
    positions_.resize(world);
  }

  // False if the rank is blocked or done.
  bool Advance(int rank) {
    Snapshot& state = ranks[rank];
    if (state.gone()) return false;
    if (positions_[rank] == programs_[rank].size()) {
      state.ending = Ending::kExited;
      return true;
    }
    const Instruction next = programs_[rank][positions_[rank]];
    Channel& channel = state.channels[next.group];
    if (next.kind == Kind::kCrash) state.alive = false;
    if (next.kind == Kind::kLaunch) channel.calls.push_back({++channel.launched, "torch.x", ""});
    if (next.kind == Kind::kWait) {
      const bool arriving = std::exchange(state.wait_channel, next.group) < 0;
      state.wait = {.number = channel.launched, .what = "torch.x", .site = "", .age = 100};
      const auto late = [&](int member) {
        return ranks[member].channels[next.group].launched < channel.launched;
      };
      if (arriving || std::ranges::any_of(groups_[next.group], late)) return arriving;
      state.wait_channel = -1;
    }
    ++positions_[rank];
    return true;
  }

  std::vector<Snapshot> ranks;

 private:
  // Two calls change places, or a rank makes one call more or less, or crashes.
  void Inject() {
    const int rank = random_.Between(0, static_cast<int>(programs_.size()) - 1);
    std::vector<Instruction>& program = programs_[rank];
    const auto at = program.begin() + random_.Between(0, static_cast<int>(program.size()));
    const int fault = random_.Between(0, 5);
    if (fault == 0) {
      program.insert(at, {Kind::kCrash, 0});
    } else if (fault == 1 || at == program.end()) {
      program.insert(at, {{Kind::kLaunch, 0}, {Kind::kWait, 0}});
    } else if (fault == 2) {
      program.erase(at);
    } else {
      std::ranges::rotate(program, at);
    }
  }

  Random& random_;
  std::vector<std::vector<Instruction>> programs_;
  std::vector<std::vector<int>> groups_;
  std::vector<size_t> positions_;
};

TEST(Verdicts, TenThousandSchedulesGiveNoFalseAndNoMissedDeadlock) {
  std::map<Finding, int> endings;
  for (int seed = 0; seed < 10'000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Execution job(random);
    const int world = static_cast<int>(job.ranks.size());
    // Each rank is seen as it was at a time of its own, as through a slow relay.
    std::vector<Snapshot> seen = job.ranks;
    std::vector<int> accused;
    for (bool moved = true; std::exchange(moved, false);) {
      for (int rank = 0; rank < world; ++rank) {
        // A delayed rank may yet move.
        moved |= random.OneIn(3) || job.Advance(rank);
        if (random.OneIn(2)) seen[rank] = job.ranks[rank];
      }
      if (!random.OneIn(6)) continue;
      const Verdict verdict = Diagnose(seen);
      accused.insert(accused.end(), verdict.stuck.begin(), verdict.stuck.end());
      ASSERT_TRUE(verdict.finding != Finding::kDeadlock || !verdict.stuck.empty());
    }
    std::vector<int> blocked;
    for (const Snapshot& rank : job.ranks) {
      if (!rank.gone()) blocked.push_back(rank.rank);
    }
    for (const int rank : accused) ASSERT_THAT(blocked, ::testing::Contains(rank));
    const Verdict last = Diagnose(job.ranks);
    ASSERT_EQ(last.stuck, blocked);
    for (const int rank : blocked) ASSERT_TRUE(last.Ends(rank));
    ++endings[last.finding];
  }
  for (const Finding finding : {Finding::kDeadlock, Finding::kLost, Finding::kFinished}) {
    EXPECT_GT(endings[finding], 500) << NameOf(finding);
  }
}

// Rank 0 has made an NCCL call that rank 1 has not, and rank 1 waits on `other`.
std::vector<Snapshot> BehindNccl(const Channel& other) {
  std::vector<Snapshot> ranks(2);
  ranks[0].world = ranks[1].world = 2;
  ranks[1].rank = 1;
  const Call call{.number = 1,
                  .what = "torch.distributed.all_reduce",
                  .site = "a.py:3",
                  .awaited = true,
                  .age = 1};
  ranks[0].channels.push_back({"nccl", "0-1", true, false, false, 1, {call}});
  ranks[1].channels.push_back(other);
  ranks[1].wait_channel = 0;
  ranks[1].wait = {.number = 1, .what = "the optimizer step", .site = "", .age = 1};
  return ranks;
}

TEST(Verdicts, AGpuThatWaitsCannotReachAFenceButItsHostCanReachGloo) {
  EXPECT_THAT(Diagnose(BehindNccl({"fences", "0-1", true, false, false, 1, {}})).report,
              HasSubstr("rank 0  has its GPU waiting in torch.distributed.all_reduce"));
  EXPECT_EQ(Diagnose(BehindNccl({"gloo", "0-1", false, false, false, 1, {}})).finding,
            Finding::kRunning);
}

TEST(Verdicts, NothingIsProvedOfBackgroundThreadsOrOfRanksThatAreNotFullySeen) {
  EXPECT_EQ(Diagnose(BehindNccl({"fences", "0-1", true, true, false, 1, {}})).finding,
            Finding::kRunning);
  std::vector<Snapshot> ranks = BehindNccl({"fences", "0-1", true, false, false, 1, {}});
  EXPECT_EQ(Diagnose({&ranks[1], 1}).finding, Finding::kRunning);
  ranks[0].unreachable = true;
  EXPECT_EQ(Diagnose(ranks).finding, Finding::kCut);
  ranks[0].unreachable = false;
  ranks[0].incomplete = true;
  EXPECT_EQ(Diagnose(ranks).finding, Finding::kRunning);
}

}  // namespace
}  // namespace freestep::watchdog
