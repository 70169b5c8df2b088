// Prints what one step costs under the collective transport, in the simulator.
#include "tests/engine/protocol.h"

#include <print>

int main() {
  using freestep::MultimodalJob;
  constexpr int kSteps = 8;
  std::println("| Ranks | Pictures | Rounds | Votes, KiB | Layers gathered | Layers reduced |");
  std::println("|---|---|---|---|---|---|");
  for (const int world : {2, 8, 64, 1024}) {
    for (const MultimodalJob& job :
         {MultimodalJob{world, 1}, {world, 0.4}, {world, 0.02}, {world, 0.4, true}}) {
      const freestep::Traffic sum = job.Run(kSteps);
      const auto mean = [](int64_t total) { return static_cast<double>(total) / kSteps; };
      std::println("| {} | {:.0f}%{} | {:.0f} | {:.0f} | {:.0f} | {:.0f} |", world,
                   100 * job.pictures, job.uneven ? ", uneven" : "", mean(sum.rounds),
                   mean(sum.vote_bytes) / 1024, mean(sum.gathers), mean(sum.reductions));
    }
  }
}
