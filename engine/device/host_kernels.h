#pragma once

#include "engine/device/device.h"

namespace freestep {

// Runs `op` on the calling thread, with the widest vectors that this processor has. Any count and
// any element-aligned address will do. Infinities and NaNs never become finite.
void AddOnHost(const AddOp& op);

}  // namespace freestep
