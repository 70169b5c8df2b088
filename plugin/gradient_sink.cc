#include "plugin/gradient_sink.h"

#include <c10/core/GradMode.h>

#include <optional>
#include <utility>

#include "plugin/tensor_memory.h"
#include "plugin/watch.h"

namespace freestep {
namespace {

std::optional<DType> DTypeOf(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return DType::kFloat32;
    case at::kBFloat16:
      return DType::kBFloat16;
    case at::kHalf:
      return DType::kFloat16;
    default:
      return std::nullopt;
  }
}

// The add runs later, and a backward function may overwrite any gradient that it can still reach.
bool NobodyElseCanWrite(const at::Tensor& tensor) {
  if (tensor.use_count() > 1) return false;
  if (!tensor.is_view()) return tensor.storage().use_count() == 1;
  return tensor._base().use_count() == 1 && tensor.storage().use_count() == 2;
}

at::Tensor ReadyToAdd(const at::Tensor& gradient) {
  const c10::NoGradGuard no_grad;
  if (gradient.layout() != at::kStrided) return ReadyToAdd(gradient.to_dense());
  if (!DTypeOf(gradient)) return ReadyToAdd(gradient.to(at::kFloat));
  const bool plain = gradient.is_contiguous() && !gradient.is_neg() && !gradient._is_zerotensor();
  if (plain && NobodyElseCanWrite(gradient)) return gradient;
  return gradient.clone(at::MemoryFormat::Contiguous);
}

}  // namespace

GradientSink::GradientSink(std::shared_ptr<Runtime> runtime, std::shared_ptr<const Layout> layout,
                           SumPlan plan, int64_t bucket_numel, float scale, const std::string& name)
    : runtime_(std::move(runtime)),
      layout_(std::move(layout)),
      scale_(scale),
      partition_device_(plan.offload ? c10::kCPU : runtime_->torch_device()),
      gradients_(Gradients::Create(layout_, std::move(plan), bucket_numel, name, runtime_->device(),
                                   runtime_->transport())) {}

void GradientSink::Take(ParamId param, const at::Tensor& gradient) {
  const ParamInfo& info = layout_->model.params.at(param);
  TORCH_CHECK(gradient.numel() == info.numel && gradient.device() == runtime_->torch_device() &&
                  !gradient.is_complex(),
              "freestep: the gradient of ", info.name, " is ", gradient.toString(),
              gradient.sizes(), ", but at deepspeed.initialize the parameter had ", info.numel,
              " elements of ", info.dtype, " on ", runtime_->torch_device());
  NoteBackwardIn(layout_->units[layout_->places[param].unit].name);
  const at::Tensor ready = ReadyToAdd(gradient);
  const std::lock_guard lock(mutex_);
  gradients_->Add({param, BufferOf(ready), DTypeOf(ready).value_or(DType::kFloat32),
                   scale_ * backward_factor_});
}

void GradientSink::TakeFrom(ParamId param, const at::Tensor& parameter) {
  const at::Tensor gradient = std::exchange(parameter.mutable_grad(), {});
  if (gradient.defined()) Take(param, gradient);
}

void GradientSink::ScaleBackward(float factor) {
  const std::lock_guard lock(mutex_);
  backward_factor_ = factor;
}

void GradientSink::EndBackward() {
  const std::lock_guard lock(mutex_);
  backward_factor_ = 1;
  gradients_->EndBackward();
}

at::Tensor GradientSink::Settle() {
  const std::lock_guard lock(mutex_);
  return FlatTensor(gradients_->Settle(), caffe2::TypeMeta::Make<float>(),
                    gradients_->partition_numel(), partition_device_);
}

void GradientSink::Clear() {
  const std::lock_guard lock(mutex_);
  gradients_->Clear();
}

void GradientSink::Discard() {
  const std::lock_guard lock(mutex_);
  gradients_->Discard();
}

}  // namespace freestep
