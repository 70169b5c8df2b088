// What ranks tell each other in each round of the agreement.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "engine/device/ops.h"
#include "engine/layout/pass.h"

namespace freestep::collective {

// One all-gather or reduce-scatter. Ranks that need equal items share it.
struct Item {
  int32_t region = 0;
  int32_t index = 0;              // in the region's catalog
  bool add = false;               // or else it is a fetch
  DType dtype = DType::kFloat32;  // in which a bucket travels
  uint16_t unused = 0;
  uint32_t scale_bits = 0;  // of the float by which its owners multiply it

  auto operator<=>(const Item&) const = default;
};

// How far a rank has come since all last met. An item has two *nodes*: one for its first use in a
// pass, and one, after all of those, for any later use.
struct Position {
  int32_t batch = 0;  // backward passes that have ended
  int32_t pass = 0;   // a Pass
  int32_t region = 0;
  int32_t call = 0;  // earlier passes of this kind and region in the batch
  int32_t node = 0;

  bool backward() const { return pass == static_cast<int32_t>(Pass::kBackward); }
};

struct Request {
  Item item;
  Position position;
};

// A rank has used `to` directly after `from`.
struct Edge {
  int32_t region = 0;
  int32_t backward = 0;
  int32_t from = 0;
  int32_t to = 0;

  auto operator<=>(const Edge&) const = default;
};

enum class State : int32_t {  // NOLINT(performance-enum-size): a vote has no padding
  kRunning,
  kWaiting,  // for one of its requests
  // In the rest the rank is *parked*: it serves the others until its meeting is complete.
  kFence,
  kGate,
  kOptionalGate,
  kExit,
};

struct Meeting {
  uint64_t digest = 0;  // of its group and purpose
  uint64_t route = 0;
  int64_t members = 0;
};

struct Vote {
  struct Standing {
    State state = State::kRunning;
    int32_t batch = 0;
    int64_t awaited = 0;  // under kWaiting, the request's serial: a rank numbers its own from zero
    Meeting meeting = {};

    bool parked() const { return state >= State::kFence; }
  };

  Standing standing;
  // Each is news since the rank's last vote.
  std::vector<Request> requests;
  std::vector<Edge> edges;
  std::vector<int32_t> dropped;  // regions

  std::string Encode() const;
  static Vote Decode(std::string_view message);
};

}  // namespace freestep::collective
