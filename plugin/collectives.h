// Tells the watchdog of torch.distributed's operations.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/pybind11.h>

#include "absl/functional/function_ref.h"

namespace freestep {

// Runs `launch`, which takes the arguments of the c10d operator `op` off `stack` and leaves its
// results.
void RecordCollective(const c10::OperatorHandle& op, c10::Stack& stack,
                      absl::FunctionRef<void()> launch);

void DefineCollectives(pybind11::module_& module);

}  // namespace freestep
