#include "plugin/gate.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <mutex>
#include <utility>

#include "plugin/collectives.h"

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

  void Set(std::weak_ptr<Transport> transport) {
    const std::lock_guard lock(mutex_);
    transport_ = std::move(transport);
  }

 private:
  Gate() {
    for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
      if (op.getNamespace() != "c10d") continue;
      library_.impl(c10::toString(op).c_str(), torch::CppFunction::makeFromBoxedFunction<Pass>());
    }
  }

  std::shared_ptr<Transport> transport() {
    const std::lock_guard lock(mutex_);
    return transport_.lock();
  }

  static void Pass(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    if (const std::shared_ptr<Transport> transport = Get().transport()) transport->Gate();
    RecordCollective(op, *stack, [&] {
      op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
    });
  }

  torch::Library library_{torch::Library::IMPL, "c10d", kKey, __FILE__, __LINE__};
  std::mutex mutex_;
  std::weak_ptr<Transport> transport_;
};

}  // namespace

void InterceptCollectives() { Gate::Get(); }

void GateCollectives(std::weak_ptr<Transport> transport) { Gate::Get().Set(std::move(transport)); }

}  // namespace freestep
