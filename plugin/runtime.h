#pragma once

#include <memory>

#include "engine/device/device.h"
#include "engine/device/scheduler.h"
#include "engine/transport/peer_group.h"
#include "engine/transport/transport.h"

namespace freestep {

// The device and the transport, which all engines of a process share: one sequence of fences means
// that ranks which step different engines get an error, where separate ones would deadlock.
class Runtime {
 public:
  // Collective.
  Runtime(int rank, int world, const PeerGroup::AllGather& all_gather, double timeout_seconds);

  Device& device() { return *device_; }
  Transport& transport() { return *transport_; }

 private:
  std::unique_ptr<Scheduler> scheduler_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Transport> transport_;
};

}  // namespace freestep
