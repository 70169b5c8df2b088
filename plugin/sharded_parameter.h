#pragma once

#include <ATen/core/Tensor.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "plugin/tensor_memory.h"

namespace freestep {

// A torch Parameter under ZeRO-3. It is either bound to full weights, and then is an ordinary
// parameter in every way, or empty, and then has a class that intercepts its use. Needs the GIL.
class ShardedParameter {
 public:
  using GradientHandler = std::function<void(const at::Tensor&)>;

  // `object` is empty. Its gradients go to `on_gradient`, on autograd's thread and without the GIL.
  ShardedParameter(pybind11::object object, pybind11::object empty_class,
                   const std::vector<int64_t>& shape, GradientHandler on_gradient);
  ShardedParameter(const ShardedParameter&) = delete;
  ShardedParameter& operator=(const ShardedParameter&) = delete;
  // Leaves the parameter as it was found.
  ~ShardedParameter();

  const at::Tensor& tensor() const { return tensor_; }
  // The full weights, at byte `offset` of some storage.
  View FullView(int64_t offset) const;

  void Bind(c10::Storage storage, int64_t offset);
  void Unbind();
  bool bound() const { return bound_; }

  // Torch drops the hook when a parameter changes its device or dtype, even if it changes back.
  // Bind calls this too.
  void KeepGradientHook();

  // Goes up with each in-place change, also through a view.
  uint32_t version() const { return VersionOf(tensor_.unsafeGetTensorImpl()->version_counter()); }

  // True while C++ code, such as an autograd graph, can reach the parameter past its class.
  bool Referenced() const;

 private:
  class GradientHook;

  void ReturnToDevice();

  pybind11::object object_;
  pybind11::object bound_class_;
  pybind11::object empty_class_;
  at::Tensor tensor_;
  View full_;
  View empty_;
  c10::Storage no_storage_;
  bool bound_ = false;
  std::unique_ptr<GradientHook> gradient_hook_;
};

}  // namespace freestep
