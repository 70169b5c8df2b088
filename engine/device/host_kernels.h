#pragma once

#include "engine/device/device.h"

namespace freestep {

// A copy of this size bypasses the cache, in which it would not stay anyway. memcpy does so only
// from a size that a virtual machine can put at hundreds of MiB.
constexpr int64_t kStreamingBytes = int64_t{16} << 20;

// These run `op` on the calling thread, with the widest vectors that this processor has. Any count
// and any element-aligned address will do.
void CopyOnHost(const CopyOp& op);
// Infinities and NaNs never become finite.
void AddOnHost(const AddOp& op);

}  // namespace freestep
