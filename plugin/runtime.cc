#include "plugin/runtime.h"

#include <ATen/Parallel.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "engine/device/accelerator.h"
#include "engine/transport/peer_probe.h"
#include "plugin/devices.h"
#include "plugin/gate.h"
#include "plugin/watch.h"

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

// GPU memory ends with its process, and other ranks may still be evaluating or saving from it. A
// process that fails must not linger, though: its exit is how a launcher learns to end the job.
// Only on_exit tells the two apart.
void LeaveOnExit(std::shared_ptr<Runtime> runtime) {
  struct Leaver {
    std::shared_ptr<Runtime> runtime;
    pid_t process = getpid();
  };
  const auto leave = [](int status, void* argument) {
    const Leaver& leaver = *static_cast<Leaver*>(argument);
    if (status != 0 || leaver.process != getpid()) return;
    // Ranks that wait for this one are told at once.
    if (const auto dog = CurrentWatchdog()) dog->recorder().Exited(status);
    leaver.runtime->transport().Leave();
  };
  on_exit(leave, new Leaver{std::move(runtime)});
}

}  // namespace

std::shared_ptr<Runtime> Runtime::Join(const Options& options,
                                       const PeerGroup::AllGather& all_gather) {
  std::shared_ptr<Runtime> runtime(new Runtime(options, all_gather));
  GateCollectives(std::shared_ptr<Transport>(runtime, runtime->transport_.get()));
  if (!options.device.is_cpu()) LeaveOnExit(runtime);
  return runtime;
}

Runtime::Runtime(const Options& options, const PeerGroup::AllGather& all_gather)
    : torch_device_(options.device),
      scheduler_(std::make_unique<InterruptibleScheduler>(
          options.device.is_cpu() ? options.world * at::get_num_threads() : 0)),
      device_(MakeDevice(options.device, *scheduler_)) {
  const std::shared_ptr<PeerGroup> group =
      PeerGroup::Join(options.rank, all_gather, *scheduler_, options.timeout);
  transport_ = ConnectPeers(group, *device_, *scheduler_, options.placement);
  group->Observe(ObserveFences(options.world));
}

bool Runtime::HasRoomForACopy(int64_t bytes) {
  constexpr int64_t kMargin = int64_t{256} << 20;
  Accelerator* accelerator = device_->accelerator();
  return accelerator == nullptr || accelerator->FreeBytes() >= bytes + kMargin;
}

}  // namespace freestep
