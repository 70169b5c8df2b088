// Runs all ranks of a job as threads of this process.
#pragma once

#include <functional>
#include <latch>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "engine/transport/peer_group.h"

namespace freestep {

// Calls `body` for each rank on a thread of its own, with the means to join the others once.
inline void OnEachRank(int world,
                       const std::function<void(int, const PeerGroup::AllGather&)>& body) {
  std::vector<std::string> messages(world);
  std::latch posted(world);
  std::vector<std::jthread> ranks;
  ranks.reserve(world);
  for (int rank = 0; rank < world; ++rank) {
    ranks.emplace_back([&, rank] {
      body(rank, [&](const std::string& own) {
        messages[rank] = own;
        posted.arrive_and_wait();
        return messages;
      });
    });
  }
}

}  // namespace freestep
