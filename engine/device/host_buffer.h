#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "engine/device/device.h"

namespace freestep {

// Zeroed host memory that a device's streams can reach. Unlike private memory, it is not copied
// page by page once a data loader has forked.
struct HostBuffer {
  // Errors name `user`.
  static HostBuffer Allocate(Device& device, int64_t bytes, const std::string& user);

  Buffer mapped;                // as the streams address it
  std::byte* pinned = nullptr;  // as the host does, if the device is an accelerator
};

}  // namespace freestep
