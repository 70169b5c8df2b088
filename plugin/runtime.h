#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "engine/device/device.h"
#include "engine/device/scheduler.h"
#include "engine/transport/peer_group.h"
#include "engine/transport/transport.h"

namespace freestep {

// The device and the transport, which all engines of a process share: one sequence of fences means
// that ranks which step different engines get an error, where separate ones would deadlock.
class Runtime {
 public:
  struct Options {
    int rank;
    int world;
    c10::Device device;
    std::optional<Placement> placement;  // without one, a probe chooses
    Seconds timeout;
  };

  // Collective. Call it without the GIL.
  static std::shared_ptr<Runtime> Join(const Options& options,
                                       const PeerGroup::AllGather& all_gather);

  c10::Device torch_device() const { return torch_device_; }
  Device& device() { return *device_; }
  Transport& transport() { return *transport_; }

  // False if weights of this size must wait in host memory while their new home is allocated.
  bool HasRoomForACopy(int64_t bytes);

 private:
  Runtime(const Options& options, const PeerGroup::AllGather& all_gather);

  c10::Device torch_device_;
  std::unique_ptr<Scheduler> scheduler_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Transport> transport_;
};

}  // namespace freestep
