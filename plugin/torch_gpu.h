// torch as the framework of the engine's CUDA device. Only a build with CUDA has it.
#pragma once

#include <c10/core/Device.h>

#include <memory>

#include "engine/device/cuda/framework.h"

namespace freestep {

c10::DeviceType GpuType();

std::shared_ptr<cuda::Framework> TorchFramework(c10::DeviceIndex gpu);

}  // namespace freestep
