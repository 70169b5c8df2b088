// Groups a model's parameters, once, into what is fetched and evicted together.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/layout/model.h"

namespace freestep {

using UnitId = int32_t;
using BlockId = int32_t;

// Parameters of one block, of one dtype, all trainable or all frozen: one buffer and one transfer.
struct Unit {
  BlockId block = 0;
  std::vector<ParamId> params;
  int64_t numel = 0;
  int64_t bytes = 0;
  std::string name;  // such as "model.layers.3 (frozen)"
};

// The units that are needed at the same time: about a transformer block.
struct Block {
  std::vector<UnitId> units;
  int64_t numel = 0;
  bool persistent = false;
};

// A module whose calls are reported, and the blocks that are in use for the length of a call.
struct Site {
  ModuleId module = 0;
  std::vector<BlockId> blocks;
};

// Where a parameter lies in the buffer of its unit.
struct Place {
  UnitId unit = 0;
  int64_t offset = 0;  // in bytes
};

struct Layout {
  Model model;
  std::vector<Unit> units;
  std::vector<Block> blocks;
  std::vector<Site> sites;
  std::vector<Place> places;  // by parameter

  BlockId BlockOf(ParamId param) const { return units[places[param].unit].block; }
};

// A module becomes one block unless it holds a stack of layers or experts, or two such blocks would
// not fit in `budget` elements. Tied parameters and persistent ones get blocks of their own.
Layout BuildLayout(Model model, int64_t budget);

// Equal on two ranks only if they group the parameters alike.
uint64_t Digest(const Layout& layout);

}  // namespace freestep
