// Who waits for whom, and who can never go on.
//
// A rank makes its calls in program order, and a wait ends only when every member has launched the
// call. So a cycle in which each rank waits for a call that the next has yet to launch is a
// deadlock even if the snapshots were taken at different times.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/watchdog/snapshot.h"

namespace freestep::watchdog {

// `ranks` are of one job and outlive the graph. Ranks without a snapshot count as running.
class WaitGraph {
 public:
  // A call that some members of its channel have yet to launch.
  struct Meeting {
    std::vector<int> missing;
    bool on_device = false;
  };

  struct Wait {
    const Snapshot* rank;
    const Call* call;
    const Meeting* meeting;
    bool blocks_host;  // or else only the compute stream
    bool provable;
  };

  // One call of a channel, as each rank made it.
  using Disagreement = std::vector<std::pair<const Snapshot*, const Call*>>;

  explicit WaitGraph(std::span<const Snapshot> ranks);

  // Null for a rank without a snapshot.
  const Snapshot* rank(int number) const { return by_number_[number]; }
  const std::vector<Wait>& waits() const { return waits_; }
  // One wait of each rank that can never go on.
  const std::vector<Wait>& stuck() const { return stuck_; }

  // The first call that members made with different operations or sizes; or, after different
  // modules.
  Disagreement FirstMismatch() const;
  Disagreement FirstDivergence() const;

 private:
  struct Group {
    std::vector<int> members;
    std::map<int, const Channel*> channels;  // by rank
    bool background = false;
    std::map<uint64_t, const Meeting*> meetings;
  };

  Group& GroupOf(const Channel& channel);
  const Meeting& MeetingOf(const Channel& channel, uint64_t number);
  void AddWaits(const Snapshot& rank);
  void FindStuck();
  Disagreement FirstDisagreement(bool (*same)(const Call&, const Call&)) const;

  std::vector<const Snapshot*> by_number_;
  std::map<std::pair<std::string, std::string>, Group> groups_;
  std::deque<Meeting> meetings_;
  std::vector<Wait> waits_;
  std::vector<Wait> stuck_;
};

}  // namespace freestep::watchdog
