#include "plugin/shard_tensors.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "engine/device/accelerator.h"
#include "plugin/tensor_memory.h"

namespace freestep {
namespace {

bool HasRoomFor(int64_t bytes, Device& device) {
  constexpr int64_t kMargin = int64_t{256} << 20;
  Accelerator* accelerator = device.accelerator();
  return accelerator == nullptr || accelerator->FreeBytes() >= bytes + kMargin;
}

}  // namespace

ShardTensors::ShardTensors(std::vector<at::Tensor> shards, Runtime& runtime)
    : shards_(std::move(shards)),
      places_(shards_.size()),
      device_(std::ranges::any_of(shards_, &at::Tensor::is_cpu) ? c10::kCPU
                                                                : runtime.torch_device()),
      offloaded_(device_ != runtime.torch_device()),
      rank_(runtime.transport().rank()) {
  int64_t bytes = 0;
  for (const at::Tensor& shard : shards_) bytes += static_cast<int64_t>(shard.nbytes());
  if (offloaded_ || HasRoomFor(bytes, runtime.device())) return;
  for (const at::Tensor& shard : shards_) shard.set_data(shard.cpu());
}

void ShardTensors::MoveInto(const Weights& weights,
                            const std::vector<std::vector<ParamId>>& contiguous) {
  for (const std::vector<ParamId>& run : contiguous) MoveRun(weights, run);
  for (ParamId param = 0; param < std::ssize(shards_); ++param) {
    if (places_[param] == nullptr && shards_[param].numel() > 0) MoveRun(weights, {param});
  }
}

std::optional<ParamId> ShardTensors::FindMoved() const {
  for (ParamId param = 0; param < std::ssize(shards_); ++param) {
    if (shards_[param].numel() > 0 && shards_[param].data_ptr() != places_[param]) return param;
  }
  return std::nullopt;
}

void ShardTensors::Store(ParamId param, const at::Tensor& whole) {
  const int64_t numel = shards_[param].numel();
  const at::Tensor slice = whole.slice(0, rank_ * numel, (rank_ + 1) * numel);
  shards_[param].narrow(0, 0, slice.numel()).copy_(slice);
}

void ShardTensors::MoveRun(const Weights& weights, const std::vector<ParamId>& run) {
  const auto shards = run |
                      std::views::transform([&](ParamId param) { return shards_.at(param); }) |
                      std::ranges::to<std::vector>();
  const at::Tensor flat =
      FlatTensor(weights.shard(run.at(0)), shards[0].dtype(), NumelOf(shards), device_);
  for (const auto& [param, copy] : std::views::zip(run, Concatenate(shards, flat))) {
    shards_[param].set_data(copy);
    places_[param] = weights.shard(param).get();
  }
}

}  // namespace freestep
