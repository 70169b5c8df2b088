#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>

#include "engine/coordinator/replica.h"
#include "plugin/runtime.h"

namespace freestep {

// One of ZeRO-2's flat groups of weights, moved to where other ranks can read it.
class FlatWeights {
 public:
  // Collective. `flat` spans its storage, and all views of it move along.
  FlatWeights(std::shared_ptr<Runtime> runtime, at::Tensor flat, const std::string& name);

  // As in Replica.
  void Publish();

 private:
  std::shared_ptr<Runtime> runtime_;
  at::Tensor flat_;
  std::unique_ptr<Replica> replica_;
};

}  // namespace freestep
