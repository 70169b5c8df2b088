#pragma once

#include <memory>

#include "tests/engine/simulator.h"

namespace freestep {

// CPU ranks whose compute stream is delayed like any other. A released buffer is poisoned on that
// stream, and reused at once.
class HostCluster : public Backend {
 public:
  std::unique_ptr<SimulatedRank> NewRank(Simulator& simulator, int rank) override;
  std::unique_ptr<Transport> Connect(std::shared_ptr<PeerGroup> group,
                                     SimulatedRank& self) override;
};

}  // namespace freestep
