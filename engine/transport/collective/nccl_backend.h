#pragma once

#include <memory>

#include "engine/device/cuda/framework.h"
#include "engine/transport/collective/backend.h"

namespace freestep::collective {

// A communicator of freestep's own, in whichever libnccl.so.2 the process has loaded. It never
// blocks inside NCCL, so another thread can always abort it. Its streams are cuda::CudaStream.
std::shared_ptr<Backend> MakeNcclBackend(std::shared_ptr<cuda::Framework> framework, int rank,
                                         int world);

}  // namespace freestep::collective
