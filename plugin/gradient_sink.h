#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <mutex>
#include <string>

#include "engine/gradients/gradients.h"
#include "plugin/runtime.h"

namespace freestep {

// Takes autograd's tensors into one model's gradient sums. Thread-safe. Call it without the GIL:
// it waits for other ranks, and takes the GIL itself to release a tensor.
class GradientSink {
 public:
  // Collective. Every gradient is multiplied by `scale`.
  GradientSink(std::shared_ptr<Runtime> runtime, std::shared_ptr<const Layout> layout, SumPlan plan,
               int64_t bucket_numel, float scale, const std::string& name);

  // The caller hands over its only reference, or else the gradient is copied.
  void Take(ParamId param, const at::Tensor& gradient);
  // Takes what autograd has stored in `parameter.grad`.
  void TakeFrom(ParamId param, const at::Tensor& parameter);
  // Multiplies the gradients from here to the end of this backward pass.
  void ScaleBackward(float factor);

  // As in Gradients.
  void EndBackward();
  at::Tensor Settle();
  void Clear();
  void Discard();

 private:
  std::shared_ptr<Runtime> runtime_;
  std::shared_ptr<const Layout> layout_;
  float scale_;
  c10::Device partition_device_;
  std::mutex mutex_;
  float backward_factor_ = 1;
  std::unique_ptr<Gradients> gradients_;
};

}  // namespace freestep
