// A torch device whose memory and stream are the fake GPU's, and whose operators run on the CPU.
// Like CUDA, it refuses to mix with CPU tensors and runs backward on a thread of its own. So a
// whole job on it takes every turn that a GPU job takes in freestep and DeepSpeed.
#pragma once

#include <c10/core/Allocator.h>

namespace freestep::stand_in {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

c10::Allocator& Allocator();

}  // namespace freestep::stand_in
