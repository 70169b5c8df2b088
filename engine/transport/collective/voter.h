#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "engine/transport/collective/vote.h"

namespace freestep::collective {

// One rank's half of the agreement: turns what the rank does into votes. Events in, votes out.
class Voter {
 public:
  // `items` is the length of its catalog.
  void AddRegion(int region, int items, bool sums);
  void DropRegion(int region);

  // As in Transport.
  void BeginPass(int region, Pass pass);
  void Use(int region, int index);
  void EndBackward();

  // Returns the request's serial.
  int64_t Need(const Item& item);
  // All ranks have met.
  void Restart();

  bool has_requests() const { return !next_.requests.empty(); }
  // Each takes the news with it.
  Vote Running() { return Cast({}); }
  Vote Waiting(int64_t serial) { return Cast({.state = State::kWaiting, .awaited = serial}); }
  Vote Parked(State state, const Meeting& meeting) {
    return Cast({.state = state, .meeting = meeting});
  }

 private:
  static constexpr int kNone = -1;

  // The rank's way through one region.
  struct Track {
    int items = 0;
    bool sums = false;
    Pass pass = Pass::kInference;
    std::array<int32_t, 3> calls{};  // by kind of pass
    // A script may call a model's parts one by one, so only a repeat shows that a pass is new.
    bool may_be_new = false;
    int64_t sweep = 0;                     // counts the passes
    std::vector<int64_t> used_in;          // by node
    std::vector<int64_t> needed_again_in;  // by item
    int previous = kNone;

    void BeginSweep();
    void Touch(int index);
    int NodeOf(int index) const { return needed_again_in[index] == sweep ? index + items : index; }
  };

  Vote Cast(const Vote::Standing& standing);

  std::map<int, Track> tracks_;
  std::set<Edge> told_;
  Vote next_;
  int32_t batch_ = 0;
  int64_t requests_ = 0;
};

}  // namespace freestep::collective
