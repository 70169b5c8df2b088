#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <vector>

#include "engine/device/device.h"
#include "engine/device/scheduler.h"
#include "engine/transport/collective/backend.h"

namespace freestep {

// What this build can compute on.
std::vector<c10::DeviceType> SupportedDevices();

// The engine's device for one of torch's. Its ranges also reach torch's profiler.
std::unique_ptr<Device> MakeDevice(c10::Device device, Scheduler& scheduler);

// Throws Error if this build has none for `device`.
std::shared_ptr<collective::Backend> MakeNcclBackend(c10::Device device, int rank, int world);

}  // namespace freestep
