#include "engine/transport/collective/socket_tree.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/socket.h>

#include <array>
#include <future>
#include <latch>

#include "tests/engine/local_job.h"

namespace freestep::collective {
namespace {

// Three levels.
constexpr int kWorld = 11;

// `body` gets its rank's tree, and the first loss that it will hear of.
void OnTree(const std::function<void(std::unique_ptr<SocketTree>&, std::future<Loss>)>& body) {
  std::vector<std::vector<SocketTree::Link>> links(kWorld);
  for (int child = 1; child < kWorld; ++child) {
    std::array<int, 2> ends{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
    links[child].push_back({SocketTree::Parent(child), "there", ends[0]});
    links[SocketTree::Parent(child)].push_back({child, "there", ends[1]});
  }
  OnEachRank(kWorld, [&](int rank, const auto& /*all_gather*/) {
    std::promise<Loss> first;
    std::once_flag once;
    auto tree = std::make_unique<SocketTree>(rank, kWorld, links[rank]);
    tree->Watch(
        {[&](const Loss& loss) { std::call_once(once, [&] { first.set_value(loss); }); }, [] {}});
    body(tree, first.get_future());
  });
}

std::vector<std::string> Exchange(Mail& mail, const std::string& own) {
  mail.Post(own);
  while (true) {
    if (auto messages = mail.Poll()) return *messages;
  }
}

TEST(SocketTree, GivesEveryRankAllMessagesOfAnySize) {
  OnTree([](auto& tree, std::future<Loss> /*loss*/) {
    for (const int bytes : {0, 1, 30'000, 3}) {
      std::vector<std::string> expected(kWorld);
      for (int rank = 0; rank < kWorld; ++rank) {
        expected[rank].assign(size_t{1} * bytes * rank, static_cast<char>(rank));
      }
      EXPECT_TRUE(Exchange(*tree, expected[tree->rank()]) == expected);
    }
    tree->Dismiss();
  });
}

TEST(SocketTree, AllHearOfARankThatHasGone) {
  for (const int gone : {0, 1, kWorld - 1}) {
    std::latch told(kWorld - 1);
    OnTree([&](auto& tree, std::future<Loss> loss) {
      if (tree->rank() == gone) return;
      EXPECT_THAT(loss.get().cause, ::testing::HasSubstr("rank " + std::to_string(gone) + " "));
      told.arrive_and_wait();
    });
  }
}

TEST(SocketTree, AllHearOneRanksCause) {
  std::latch told(kWorld);
  OnTree([&](auto& tree, std::future<Loss> loss) {
    if (tree->rank() == kWorld - 1) {
      tree->Raise({"no room"});
    } else {
      EXPECT_EQ(loss.get().cause, "no room");
    }
    told.arrive_and_wait();
  });
}

}  // namespace
}  // namespace freestep::collective
