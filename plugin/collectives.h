// Describes torch.distributed's operations to the watchdog, and to the collective transport's gate.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/pybind11.h>

#include "absl/functional/function_ref.h"
#include "engine/transport/transport.h"

namespace freestep {

// Runs `launch`, which takes the arguments of the c10d operator `op` off `stack` and leaves its
// results. With `meeting`, all ranks of the operation first meet at that transport's gate.
void RunCollective(const c10::OperatorHandle& op, c10::Stack& stack, Transport* meeting,
                   absl::FunctionRef<void()> launch);

void DefineCollectives(pybind11::module_& module);

}  // namespace freestep
