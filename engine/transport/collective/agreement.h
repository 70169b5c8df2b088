// Decides which collective all ranks launch next.
//
// In each round every rank votes once: when it has new requests, waits for one, or is parked. A
// request is *ripe* once every other rank has made it too, has passed it, or is parked. Ripe
// requests run, and the other ranks serve them. If no rank could go on after that, the lowest
// request runs all the same, so ranks never wait for each other's requests for ever. Any order
// would be correct. This one sweeps over the model once for all ranks, however they are skewed.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "engine/transport/collective/order.h"
#include "engine/transport/collective/vote.h"

namespace freestep::collective {

struct Decision {
  static constexpr int64_t kServes = -1;

  struct Run {
    Item item;
    std::vector<int64_t> serials;  // by rank: the request that it fulfils, or kServes
  };

  // Whether any rank can still go on.
  enum class Outlook : uint8_t {
    kOpen,
    kDeadlock,  // all are parked, and no meeting is complete
    kLeft,      // the same, with some at their exit
    kDiverged,  // the ranks of a meeting came by different routes
  };

  std::vector<Run> runs;       // in the order of launch
  std::vector<bool> released;  // by rank: from its meeting, after the runs
  bool all_met = false;
  std::vector<int32_t> freed;  // regions that all ranks have dropped
  Outlook outlook = Outlook::kOpen;
  int leaver = 0;  // under kLeft
};

// Votes in, decisions out. Every rank has a copy, and they see the same votes.
class Agreement {
 public:
  explicit Agreement(int world) : ranks_(world) {}

  // `items` is the length of its catalog.
  void AddRegion(int region, int items);

  // `votes` are by rank.
  Decision Decide(std::span<const Vote> votes);

 private:
  struct Rank {
    Vote::Standing standing;
    std::map<int64_t, Request> pending;  // by serial
    int64_t requests = 0;
    std::array<std::optional<Position>, 2> latest;  // of its fetches, and of its adds
  };

  struct RegionState {
    std::array<Order, 2> orders;  // forward and backward
    size_t dropped_by = 0;
  };

  void Hear(Rank& rank, const Vote& vote, Decision& decision);
  void CompleteMeetings(Decision& decision) const;
  bool AnyCanGoOn(const Decision& decision) const;
  std::optional<Item> Choose(bool ripe_only) const;
  bool Before(const Position& one, const Position& other) const;
  bool Ripe(const Request& request) const;
  Decision::Run Take(const Item& item);
  void BreakImpasse(Decision& decision) const;

  std::vector<Rank> ranks_;
  std::map<int32_t, RegionState> regions_;
};

}  // namespace freestep::collective
