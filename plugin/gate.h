#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "engine/transport/transport.h"

namespace freestep {

// Makes torch.distributed's operations known to the watchdog. GateCollectives includes it.
void InterceptCollectives();

// From now on, and for as long as `transport` lives, each of torch.distributed's operations goes
// through its gate first. With `meeting`, the gate waits for the other ranks of the operation. It
// replaces the transport of an earlier call.
void GateCollectives(std::weak_ptr<Transport> transport, bool meeting);

void DefineGate(pybind11::module_& module);

}  // namespace freestep
