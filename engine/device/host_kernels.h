#pragma once

#include "engine/device/device.h"

namespace freestep {

// These run `op` on the calling thread, with the widest vectors that this processor has. Any count
// and any element-aligned address will do.

void CopyOnHost(const CopyOp& op, bool bypass_cache);
// Infinities and NaNs never become finite.
void AddOnHost(const AddOp& op);

}  // namespace freestep
