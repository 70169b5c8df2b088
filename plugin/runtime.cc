#include "plugin/runtime.h"

#include <ATen/Parallel.h>
#include <pybind11/pybind11.h>

#include <utility>

#include "engine/device/host_device.h"
#include "engine/transport/peer_transport.h"

namespace py = pybind11;

namespace freestep {
namespace {

// Lets Ctrl-C, and a launcher's signal handlers, end a wait.
class InterruptibleScheduler : public ThreadScheduler {
 public:
  using ThreadScheduler::ThreadScheduler;

  void CheckInterrupts() override {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }
};

}  // namespace

Runtime::Runtime(int rank, int world, const PeerGroup::AllGather& all_gather,
                 double timeout_seconds)
    : scheduler_(std::make_unique<InterruptibleScheduler>(world * at::get_num_threads())),
      device_(std::make_unique<HostDevice>(*scheduler_)) {
  auto group = PeerGroup::Join(rank, all_gather, *scheduler_, Seconds(timeout_seconds));
  transport_ = std::make_unique<PeerTransport>(std::move(group), *device_, *scheduler_);
}

}  // namespace freestep
