// What the real coordinator and gradient code ask of a transport, as one rank trains.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/layout/pass.h"

namespace freestep {

// The model is a stack of equal layers, each one unit and one bucket.
struct Plot {
  int layers = 0;
  int resident = 0;  // layers
  int prefetch = 0;
};

struct MicroBatch {
  std::vector<int> route;  // layers
  bool trains = true;
};

using Step = std::vector<MicroBatch>;

struct Line {
  enum class Kind : uint8_t {
    kFetch,
    kAdd,
    kWait,
    kFlush,
    kBeginPass,
    kUse,
    kEndBackward,
    kFence,
    kStepped
  };

  Kind kind;
  int value = 0;  // a layer; under kWait, the number of a fetch or add; under kBeginPass, a Pass
};

std::vector<Line> WriteScript(const Plot& plot, const std::vector<Step>& steps);

}  // namespace freestep
