#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "engine/error.h"
#include "engine/watchdog/folder.h"
#include "engine/watchdog/recorder.h"
#include "engine/watchdog/service/views.h"
#include "engine/watchdog/service/wire.h"
#include "tests/engine/simulator.h"
#include "tests/watchdog/fuzz.h"

namespace freestep::watchdog {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class Records : public ::testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root); }

  fs::path Write(const std::string& job, int rank) const {
    fs::create_directories(root / job);
    Recorder recorder(RecordPath(root / job, rank), {job, "train.py", rank, 2});
    recorder.SetStep(7, 1);
    recorder.SetPhase(Phase::kForward);
    recorder.EnterUnit(rank == 0 ? "a\"\\\n\x1b[2J\xff" : "visual", true);
    recorder.Launch(recorder.OpenChannel({"fences", {0, 1}, true}), {"a fence", "train.py:1"});
    if (rank == 0) {
      recorder.Block(
          recorder.Launch(recorder.OpenChannel({"0", {0, 1}}), {"torch.x", "train.py:2", 8}));
    }
    if (rank == 1) recorder.Raised("IndexError: empty prompt");
    return RecordPath(root / job, rank);
  }

  static std::string Contents(const fs::path& path) {
    std::string bytes(fs::file_size(path), '\0');
    std::ifstream(path).read(bytes.data(), std::ssize(bytes));
    return bytes;
  }

  const fs::path root = fs::path(::testing::TempDir()) / ("records" + std::to_string(getpid()));
};

TEST_F(Records, ArePrivateAndBoundedAndKeepTheLatestEvents) {
  fs::create_directories(root);
  Recorder recorder(root / "a", {"job", "train.py", 0, 1});
  for (int unit = 0; unit < 100'000; ++unit) {
    recorder.EnterUnit("unit" + std::to_string(unit), true);
  }
  recorder.EnterUnit("unit5", true);
  for (int tag = 0; tag < 100; ++tag) recorder.OpenChannel({std::to_string(tag), {0}});
  const Snapshot rank = RecordFile(root / "a").Read({.events = 3});
  EXPECT_EQ(rank.events.back().what, "unit5");
  EXPECT_TRUE(rank.incomplete);
  EXPECT_EQ(fs::file_size(root / "a"), sizeof(format::Record));
  EXPECT_EQ(fs::status(root / "a").permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(Records, ThatAreDamagedOrNewerGetAnErrorThatSaysSo) {
  const fs::path path = Write("job", 0);
  const std::string whole = Contents(path);
  const auto expect = [&](std::string bytes, size_t at, char value, const char* message) {
    bytes[at] = value;
    std::ofstream(path) << bytes;
    EXPECT_THAT([&] { RecordFile(path).Read({}); },
                ThrowsMessage<Error>(AllOf(HasSubstr(path.string()), HasSubstr(message))));
  };
  expect(whole.substr(0, whole.size() - 1), 0, 'F', "truncated");
  expect(whole, 0, 'x', "not a flight record");
  expect(whole, offsetof(format::Header, version), 2, "format version 2");
  expect(whole, offsetof(format::Header, rank), 9, "the rank is out of range");
}

TEST_F(Records, NamesStayTextInATerminalAndInMetrics) {
  Write("job", 0);
  Write("job", 1);
  const std::vector<Job> jobs{LoadJob(root / "job", 10)};
  EXPECT_THAT(AsText(jobs),
              AllOf(HasSubstr("rank 1 raised IndexError"), ::testing::Not(HasSubstr("\x1b"))));
  EXPECT_THAT(AsMetrics(jobs), HasSubstr("unit=\"a\\\"\\\\\\n\x1b[2J\xef\xbf\xbd\","));
  EXPECT_TRUE(nlohmann::json::accept(AsJson(jobs)));
}

TEST_F(Records, OnlyTheOldestJobsArePrunedAndNeverARenamedOne) {
  for (const char* job : {"1", "2", "3", "4"}) Write(job, 0);
  fs::rename(root / "1", root / "0-kept");
  PruneJobs(root, 2);
  EXPECT_THAT(ListJobs(root), ::testing::ElementsAre(root / "4", root / "3", root / "0-kept"));
}

TEST_F(Records, MutatedOnesAndMutatedMessagesAreRefusedOrShown) {
  const std::string record = FuzzInputOf(Contents(Write("job", 0)));
  Write("job", 1);
  const std::string message = EncodeRanks(LoadJob(root / "job", 10).ranks);
  Random random(1);
  for (const std::string& seed : {record, message}) {
    if (const char* corpus = std::getenv("FUZZ_CORPUS")) {  // NOLINT(concurrency-mt-unsafe)
      std::ofstream(fs::path(corpus) / std::to_string(seed.size())) << seed;
    }
    ASSERT_TRUE(Fuzz(seed));
    int accepted = 0;
    for (int trial = 0; trial < 500; ++trial) {
      std::string input = seed;
      for (int change = random.Between(1, 3); change > 0; --change) {
        random.Of(input) =
            static_cast<char>(random.OneIn(2) ? random.Between('0', '9') : random.Between(0, 255));
      }
      accepted += Fuzz(input) ? 1 : 0;
    }
    EXPECT_THAT(accepted, AllOf(::testing::Gt(10), ::testing::Lt(490)));
  }
}

}  // namespace
}  // namespace freestep::watchdog
