#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "engine/coordinator/weights.h"
#include "plugin/runtime.h"

namespace freestep {

// This rank's shards of one model as DeepSpeed sees them: the `ds_tensor` of each parameter.
class ShardTensors {
 public:
  ShardTensors() = default;
  // Where the GPU has no room for a second copy, the shards wait on the host until MoveInto.
  ShardTensors(std::vector<at::Tensor> shards, Runtime& runtime);

  // True if a job on a GPU had any of them on the host. All of them then end up there.
  bool offloaded() const { return offloaded_; }

  // Makes each a view of its place in `weights`, and those in each list of `contiguous` views of
  // one storage.
  void MoveInto(const Weights& weights, const std::vector<std::vector<ParamId>>& contiguous);
  // One that other code has given new memory since.
  std::optional<ParamId> FindMoved() const;

  // Overwrites the shard with its slice of the flat, whole parameter.
  void Store(ParamId param, const at::Tensor& whole);

 private:
  void MoveRun(const Weights& weights, const std::vector<ParamId>& run);

  std::vector<at::Tensor> shards_;
  std::vector<const void*> places_;  // null until moved
  c10::Device device_ = c10::kCPU;
  bool offloaded_ = false;
  int rank_ = 0;
};

}  // namespace freestep
