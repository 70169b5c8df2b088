// The time of one verdict over 1,024 simulated ranks, each with full records of three groups.
#include "engine/watchdog/verdict.h"

#include <algorithm>
#include <chrono>
#include <print>

int main() {
  namespace dog = freestep::watchdog;
  constexpr int kWorld = 1024;
  std::vector<dog::Snapshot> ranks(kWorld);
  for (int number = 0; number < kWorld; ++number) {
    dog::Snapshot& rank = ranks[number];
    rank.rank = number;
    rank.world = kWorld;
    // The last rank waits on another group than the rest.
    rank.wait_channel = number == kWorld - 1 ? 1 : 0;
    for (int group = 0; group < 3; ++group) {
      const uint64_t launched = group == rank.wait_channel ? 101 : 100;
      dog::Channel channel{std::to_string(group), "0-1023", true, false, false, launched, {}};
      for (uint64_t call = launched - dog::format::kCalls + 1; call <= launched; ++call) {
        channel.calls.push_back(
            {call, "torch.distributed.all_reduce", "train.py:88", 8, -1, 0, true, 1});
      }
      if (group == rank.wait_channel) rank.wait = channel.calls.back();
      rank.channels.push_back(channel);
    }
  }
  std::vector<double> times;
  dog::Verdict verdict;
  for (int run = 0; run < 11; ++run) {
    const auto start = std::chrono::steady_clock::now();
    verdict = dog::Diagnose(ranks);
    times.push_back(
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
            .count());
  }
  std::ranges::sort(times);
  std::println("{}\nmedian of 11: {:.1f} ms", verdict.report, times[5]);
}
