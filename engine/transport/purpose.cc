#include "engine/transport/purpose.h"

namespace freestep {

void ComparePurposes(std::span<const Purpose> by_rank) {
  const Purpose& first = by_rank[0];
  for (size_t peer = 1; peer < by_rank.size(); ++peer) {
    if (by_rank[peer].text != first.text) {
      throw Error("rank 0 is at ", first.text, ", but rank ", peer, " is at ", by_rank[peer].text,
                  ". All ranks must make these calls in one order.");
    }
    if (by_rank[peer].digest != first.digest) {
      throw Error(
          "ranks 0 and ", peer, " are at ", first.text,
          " with different parameters. They must agree in order, size, dtype and requires_grad.");
    }
  }
}

std::string ExitedWhileAwaited(int gone, int waiter, const std::string& purpose) {
  return absl::StrCat("rank ", gone, " exited while rank ", waiter, " waited for it at ", purpose,
                      ". The cause is in its own output.");
}

std::string WaitedTooLong(int waiter, double seconds, const std::string& purpose,
                          const std::string& awaited) {
  return absl::StrCat("rank ", waiter, " waited ", seconds, " s at ", purpose, " for ", awaited,
                      ". Look for a collective call that only some ranks make; if they are merely "
                      "slow, raise the timeout of the process group.");
}

}  // namespace freestep
