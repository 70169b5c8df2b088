#include "plugin/flat_weights.h"

#include <utility>

#include "plugin/tensor_memory.h"

namespace freestep {

FlatWeights::FlatWeights(std::shared_ptr<Runtime> runtime, at::Tensor flat, const std::string& name)
    : runtime_(std::move(runtime)), flat_(std::move(flat)) {
  const auto bytes = static_cast<int64_t>(flat_.nbytes());
  const c10::Device device = runtime_->torch_device();
  TORCH_CHECK(flat_.storage().nbytes() == flat_.nbytes() && flat_.device() == device,
              "freestep: a group of ZeRO-2 weights shares its storage with other tensors, or is "
              "not on ",
              device);
  at::Tensor values = flat_;
  if (!runtime_->HasRoomForACopy(bytes)) {
    values = flat_.cpu();
    flat_.storage().set_data_ptr({nullptr, device});
  }
  replica_ =
      std::make_unique<Replica>(bytes / runtime_->transport().world(), name, runtime_->transport());
  const at::Tensor moved =
      FlatTensor(replica_->buffer(), flat_.dtype(), flat_.numel(), device).copy_(values);
  flat_.storage().set_data_ptr(moved.storage().set_data_ptr({nullptr, device}));
}

void FlatWeights::Publish() {
  TORCH_CHECK(flat_.data_ptr() == replica_->buffer().get(),
              "freestep: the weights were moved to other memory after deepspeed.initialize, as "
              "share_memory() does. Other ranks cannot read them there.");
  replica_->Publish();
}

}  // namespace freestep
