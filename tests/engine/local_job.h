// Runs all ranks of a job as threads of this process.
#pragma once

#include <functional>
#include <latch>
#include <memory>
#include <mutex>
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
  // For TSan, which cannot see a latch's wait, as that ends inside libstdc++.so.
  std::mutex mutex;
  std::vector<std::jthread> ranks;
  ranks.reserve(world);
  for (int rank = 0; rank < world; ++rank) {
    ranks.emplace_back([&, rank] {
      body(rank, [&](const std::string& own) {
        std::unique_lock lock(mutex);
        messages[rank] = own;
        lock.unlock();
        posted.arrive_and_wait();
        lock.lock();
        return messages;
      });
    });
  }
}

}  // namespace freestep
