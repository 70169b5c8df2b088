#include "plugin/flat_weights.h"

#include <utility>

#include "plugin/tensor_memory.h"

namespace freestep {

FlatWeights::FlatWeights(std::shared_ptr<Runtime> runtime, const std::vector<at::Tensor>& parts,
                         const std::string& name)
    : runtime_(std::move(runtime)) {
  const int64_t numel = NumelOf(parts);
  at::ScalarType type = parts.at(0).scalar_type();
  for (const at::Tensor& part : parts) type = c10::promoteTypes(type, part.scalar_type());
  const int64_t bytes = numel * static_cast<int64_t>(c10::elementSize(type));
  replica_ =
      std::make_unique<Replica>(bytes / runtime_->transport().world(), name, runtime_->transport());
  flat_ = FlatTensor(replica_->buffer(), c10::scalarTypeToTypeMeta(type), numel,
                     runtime_->torch_device());
  Concatenate(parts, flat_);
}

void FlatWeights::Publish() {
  TORCH_CHECK(flat_.data_ptr() == replica_->buffer().get(),
              "freestep: the weights were moved to other memory after deepspeed.initialize, as "
              "share_memory() does. Other ranks cannot read them there.");
  replica_->Publish();
}

}  // namespace freestep
