#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "engine/device/device.h"
#include "engine/device/scheduler.h"
#include "engine/transport/collective/socket_tree.h"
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
    Seconds timeout;
    int compute_threads;  // of all ranks
  };

  // Both are collective. Call them without the GIL. Without `placement`, a probe chooses.
  static std::shared_ptr<Runtime> JoinPeers(const Options& options,
                                            std::optional<Placement> placement,
                                            const PeerGroup::AllGather& all_gather);
  // On NCCL, unless there is `gloo`.
  static std::shared_ptr<Runtime> JoinCollective(
      const Options& options, const std::vector<collective::SocketTree::Link>& links,
      c10::intrusive_ptr<c10d::Backend> gloo);

  c10::Device torch_device() const { return torch_device_; }
  Device& device() { return *device_; }
  Transport& transport() { return *transport_; }

  // Call it without the GIL as the script ends, with the exception if it has raised one. Under the
  // collective transport, a rank that has ended well serves the others until they end too.
  void EndScript(const std::optional<std::string>& exception);

 private:
  explicit Runtime(const Options& options);

  c10::Device torch_device_;
  std::unique_ptr<Scheduler> scheduler_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Transport> transport_;
};

}  // namespace freestep
