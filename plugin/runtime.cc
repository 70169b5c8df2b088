#include "plugin/runtime.h"

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "engine/transport/collective/collective_transport.h"
#include "engine/transport/peer_probe.h"
#include "plugin/devices.h"
#include "plugin/gate.h"
#include "plugin/gloo_backend.h"
#include "plugin/observer.h"
#include "plugin/watch.h"

namespace py = pybind11;

namespace freestep {
namespace {

// Lets Ctrl-C, and a launcher's signal handlers, end a wait.
class InterruptibleScheduler : public ThreadScheduler {
 public:
  using ThreadScheduler::ThreadScheduler;

  void CheckInterrupts() override {
    if (Py_IsInitialized() == 0) return;
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }

  void Block(absl::FunctionRef<void()> work) override {
    std::optional<py::gil_scoped_release> released;
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
    work();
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

std::shared_ptr<Runtime> Runtime::JoinPeers(const Options& options,
                                            std::optional<Placement> placement,
                                            const PeerGroup::AllGather& all_gather) {
  std::shared_ptr<Runtime> runtime(new Runtime(options));
  const std::shared_ptr<PeerGroup> group =
      PeerGroup::Join(options.rank, all_gather, *runtime->scheduler_, options.timeout);
  runtime->transport_ = ConnectPeers(group, *runtime->device_, *runtime->scheduler_, placement);
  group->Observe(ObserveForWatchdog(options.world));
  GateCollectives(std::shared_ptr<Transport>(runtime, runtime->transport_.get()), false);
  if (!options.device.is_cpu()) LeaveOnExit(runtime);
  return runtime;
}

std::shared_ptr<Runtime> Runtime::JoinCollective(
    const Options& options, const std::vector<collective::SocketTree::Link>& links,
    c10::intrusive_ptr<c10d::Backend> gloo) {
  auto tree = std::make_unique<collective::SocketTree>(options.rank, options.world, links);
  std::shared_ptr<Runtime> runtime(new Runtime(options));
  runtime->transport_ = std::make_unique<collective::CollectiveTransport>(
      std::move(tree),
      gloo ? MakeGlooBackend(std::move(gloo), !options.device.is_cpu())
           : MakeNcclBackend(options.device, options.rank, options.world),
      *runtime->device_, *runtime->scheduler_,
      collective::CollectiveTransport::Options{options.timeout}, ObserveForWatchdog(options.world));
  MarkTrainingThread();
  GateCollectives(std::shared_ptr<Transport>(runtime, runtime->transport_.get()), true);
  return runtime;
}

Runtime::Runtime(const Options& options)
    : torch_device_(options.device),
      scheduler_(std::make_unique<InterruptibleScheduler>(options.compute_threads)),
      device_(MakeDevice(options.device, *scheduler_)) {}

void Runtime::EndScript(const std::optional<std::string>& exception) {
  auto* transport = dynamic_cast<collective::CollectiveTransport*>(transport_.get());
  if (transport == nullptr) return;
  if (!exception) return transport->Leave();
  transport->Abandon(absl::StrCat("rank ", transport->rank(), " raised ", *exception));
}

}  // namespace freestep
