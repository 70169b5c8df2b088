#include "engine/device/host_buffer.h"

#include <memory>

#include "engine/device/accelerator.h"
#include "engine/device/host_memory.h"
#include "engine/device/shared_memory.h"

namespace freestep {

HostBuffer HostBuffer::Allocate(Device& device, int64_t bytes, const std::string& user) {
  Accelerator* accelerator = device.accelerator();
  if (accelerator != nullptr) CheckRoomToPin(bytes, user);
  const std::shared_ptr<SharedMemory> host = SharedMemory::Create(bytes);
  host->Commit();
  const Buffer memory(host, host->data());
  if (accelerator == nullptr) return {memory};
  return {accelerator->Pin(memory, host->handle().bytes), host->data()};
}

}  // namespace freestep
