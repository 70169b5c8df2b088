#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "engine/device/device.h"

namespace freestep {

// A device with memory of its own, whose streams reach other memory only once it is mapped for
// them. These calls, and the release of their buffers, wait for the whole device: they are for
// set-up. Buffers may outlive the device. Failures throw Error.
class Accelerator : public Device {
 public:
  Accelerator* accelerator() final { return this; }

  // What AllocateApart can get now.
  virtual int64_t FreeBytes() = 0;

  // Zeroed device memory that no allocator subdivides or remaps, so that it can be exported.
  virtual Buffer AllocateApart(int64_t bytes) = 0;

  // Export names a result of AllocateApart, and Import maps it in another process. The exporter
  // keeps the memory, and stays alive, for as long as any import is in use.
  virtual std::string Export(std::byte* memory) = 0;
  virtual Buffer Import(const std::string& exported) = 0;

  // Throws if the user has ruled out access between devices, or if a mere trial could hang.
  virtual void CheckPeerAccessIsAdvisable() = 0;

  // Locks `host` in RAM, and keeps it alive. Streams reach it at the address of the result.
  virtual Buffer Pin(Buffer host, int64_t bytes) = 0;
};

}  // namespace freestep
