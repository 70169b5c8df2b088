#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "engine/coordinator/replica.h"
#include "plugin/runtime.h"

namespace freestep {

// One of ZeRO-2's flat groups of weights, in a place where other ranks can read it.
class FlatWeights {
 public:
  // Collective. Concatenates `parts`, which may be on the host, and whose elements divide evenly
  // among the ranks.
  FlatWeights(std::shared_ptr<Runtime> runtime, const std::vector<at::Tensor>& parts,
              const std::string& name);

  const at::Tensor& flat() const { return flat_; }

  // As in Replica.
  void Publish();

 private:
  std::shared_ptr<Runtime> runtime_;
  at::Tensor flat_;
  std::unique_ptr<Replica> replica_;
};

}  // namespace freestep
