#pragma once

#include <memory>

#include "engine/transport/transport.h"

namespace freestep {

// Makes torch.distributed's operations known to the watchdog. GateCollectives includes it.
void InterceptCollectives();

// From now on, and for as long as `transport` lives, each of torch.distributed's operations goes
// through its gate first. It replaces the transport of an earlier call.
void GateCollectives(std::weak_ptr<Transport> transport);

}  // namespace freestep
