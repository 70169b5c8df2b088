// Chooses the peer transport's placement by trying it.
#pragma once

#include <memory>
#include <optional>

#include "engine/device/device.h"
#include "engine/device/scheduler.h"
#include "engine/transport/peer_group.h"
#include "engine/transport/transport.h"

namespace freestep {

// Collective. A transport on which every rank has fetched from and added to every other, with the
// right results. Without `wanted`, that is in device memory where possible. `device` and
// `scheduler` outlive it.
std::unique_ptr<Transport> ConnectPeers(const std::shared_ptr<PeerGroup>& group, Device& device,
                                        Scheduler& scheduler, std::optional<Placement> wanted);

}  // namespace freestep
