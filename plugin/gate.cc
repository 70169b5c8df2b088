#include "plugin/gate.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <mutex>
#include <utility>

#include "plugin/collectives.h"
#include "plugin/watch.h"

namespace freestep {
namespace {

// Every call of a process group is a c10d operator, and every operator passes this dispatch key,
// also in inference mode.
constexpr c10::DispatchKey kKey = c10::DispatchKey::BackendSelect;

class Gate {
 public:
  // Never destroyed, since other threads may be in a collective as the process exits.
  static Gate& Get() {
    static auto* const gate = new Gate;
    return *gate;
  }

  void Set(std::weak_ptr<Transport> transport, bool meeting) {
    const std::lock_guard lock(mutex_);
    transport_ = std::move(transport);
    meeting_ = meeting;
  }

  // The transport, and whether its gate is a meeting.
  std::pair<std::shared_ptr<Transport>, bool> transport() {
    const std::lock_guard lock(mutex_);
    return {transport_.lock(), meeting_};
  }

 private:
  Gate() {
    for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
      if (op.getNamespace() != "c10d") continue;
      library_.impl(c10::toString(op).c_str(), torch::CppFunction::makeFromBoxedFunction<Pass>());
    }
  }

  static void Pass(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto [transport, meeting] = Get().transport();
    if (transport && !meeting) transport->Gate({});
    RunCollective(op, *stack, meeting ? transport.get() : nullptr, [&] {
      op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
    });
  }

  torch::Library library_{torch::Library::IMPL, "c10d", kKey, __FILE__, __LINE__};
  std::mutex mutex_;
  std::weak_ptr<Transport> transport_;
  bool meeting_ = false;
};

}  // namespace

void InterceptCollectives() { Gate::Get(); }

void GateCollectives(std::weak_ptr<Transport> transport, bool meeting) {
  Gate::Get().Set(std::move(transport), meeting);
}

void DefineGate(pybind11::module_& module) {
  const auto pass = [](std::string what, std::string group, int members, bool optional) {
    if (const auto transport = Gate::Get().transport().first; transport && OnTrainingThread()) {
      transport->Gate({{std::move(what)}, std::move(group), members, optional});
    }
  };
  module.def("gate", pass, pybind11::call_guard<pybind11::gil_scoped_release>());
  module.def("open_gate", [] { GateCollectives({}, false); });
}

}  // namespace freestep
