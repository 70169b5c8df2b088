#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "engine/transport/collective/backend.h"

namespace freestep {

// `gloo` is a group of all ranks that nothing else uses. Its calls pass no gate.
std::shared_ptr<collective::Backend> MakeGlooBackend(c10::intrusive_ptr<c10d::Backend> gloo,
                                                     bool accelerator);

}  // namespace freestep
