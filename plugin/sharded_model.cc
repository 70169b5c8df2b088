#include "plugin/sharded_model.h"

#include <ATen/ops/empty.h>
#include <c10/core/AutogradState.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "plugin/saved_tensors.h"
#include "plugin/watch.h"

namespace py = pybind11;

namespace freestep {
namespace {

using Registry = std::unordered_map<const c10::TensorImpl*, std::pair<ShardedModel*, ParamId>>;

Registry& OpenParameters() {
  static auto* const registry = new Registry;
  return *registry;
}

// Calls of sites that are under way on this thread, in all models.
thread_local int open_calls = 0;

bool InBackward() { return torch::autograd::get_current_graph_task_id() != -1; }

template <class Visit>
void ForEachTensor(py::handle value, const Visit& visit) {
  if (THPVariable_Check(value.ptr())) {
    visit(THPVariable_Unpack(value.ptr()));
  } else if (py::isinstance<py::tuple>(value) || py::isinstance<py::list>(value)) {
    for (const py::handle item : value) ForEachTensor(item, visit);
  } else if (py::isinstance<py::dict>(value)) {
    for (const auto& item : py::cast<py::dict>(value)) ForEachTensor(item.second, visit);
  }
}

template <class Call>
auto WithoutGil(Call call) {
  const py::gil_scoped_release released;
  return call();
}

}  // namespace

std::shared_ptr<ShardedModel> ShardedModel::Adopt(
    std::shared_ptr<Runtime> runtime, std::shared_ptr<const Layout> layout,
    const std::vector<Source>& sources, const std::vector<std::vector<ParamId>>& contiguous,
    Budget budget, const std::shared_ptr<GradientSink>& sink, const std::string& name) {
  std::shared_ptr<ShardedModel> model(new ShardedModel(std::move(runtime), std::move(layout)));
  model->shards_ = {
      sources | std::views::transform(&Source::shard) | std::ranges::to<std::vector>(),
      *model->runtime_};
  model->weights_ = WithoutGil([&] {
    return Weights::Create(model->layout_, {name, budget, contiguous, model->shards_.offloaded()},
                           model->runtime_->device(), model->runtime_->transport());
  });
  for (ParamId param = 0; param < std::ssize(sources); ++param) {
    const Source& source = sources[param];
    const auto to = model->layout_->model.params.at(param).trainable ? sink : nullptr;
    model->params_.emplace_back(source.parameter, source.empty_class, source.shape,
                                [to, param](const at::Tensor& gradient) {
                                  if (to) to->Take(param, gradient);
                                });
    OpenParameters()[model->params_.back().tensor().unsafeGetTensorImpl()] = {model.get(), param};
  }
  model->shards_.MoveInto(*model->weights_, contiguous);
  model->Publish("the set-up");
  model->BindPersistent();
  return model;
}

ShardedModel::ShardedModel(std::shared_ptr<Runtime> runtime, std::shared_ptr<const Layout> layout)
    : runtime_(std::move(runtime)),
      layout_(std::move(layout)),
      gathered_(layout_->places.size()),
      not_gathered_(layout_->blocks.size()) {
  for (ParamId param = 0; param < std::ssize(gathered_); ++param) {
    ++not_gathered_[layout_->BlockOf(param)];
  }
}

void ShardedModel::Close() {
  const auto turn = TakeTurn();
  while (!calls_.empty()) EndCall(calls_.size() - 1);
  for (const ShardedParameter& parameter : params_) {
    OpenParameters().erase(parameter.tensor().unsafeGetTensorImpl());
  }
  params_.clear();
  shards_ = {};
  lingering_.clear();
  lent_.clear();
  persistent_.clear();
  weights_ = nullptr;
}

std::optional<ShardedModel::Found> ShardedModel::Find(const at::Tensor& tensor) {
  const auto entry = OpenParameters().find(tensor.unsafeGetTensorImpl());
  if (entry == OpenParameters().end()) return std::nullopt;
  return Found{entry->second.first->shared_from_this(), entry->second.second};
}

bool ShardedModel::Computing() {
  // Function.apply switches forward-mode AD off. So does inference mode.
  const bool in_function =
      !c10::AutogradState::get_tls_state().get_fw_grad_mode() && !c10::InferenceMode::is_enabled();
  return open_calls > 0 || in_function || InBackward();
}

void ShardedModel::Enter(int site) {
  ReleaseLeftovers();
  BindPersistent();
  // Once a pass: in backward, each recomputed layer is an outermost call.
  if (calls_.empty() && !InBackward()) {
    CheckShards();
    std::ranges::for_each(params_, &ShardedParameter::KeepGradientHook);
  }
  NotePass(calls_.empty());
  calls_.push_back({site, std::this_thread::get_id(), {}, PushSavedTensorHooks()});
  ++open_calls;
  for (const BlockId block : layout_->sites.at(site).blocks) {
    if (not_gathered_[block] == 0) continue;
    Hold(block);
    calls_.back().held.push_back(block);
  }
}

void ShardedModel::Exit(int site) {
  const auto call = std::ranges::find_if(calls_.rbegin(), calls_.rend(), [site](const Call& call) {
    return call.site == site && call.thread == std::this_thread::get_id();
  });
  if (call != calls_.rend()) EndCall(calls_.rend() - call - 1);
  ReleaseLeftovers();
}

py::object ShardedModel::CallWithWeights(const py::object& function, const py::tuple& args,
                                         const py::dict& kwargs, bool lend) {
  std::vector<std::pair<std::shared_ptr<ShardedModel>, BlockId>> held;
  const auto release = c10::make_scope_exit([&] {
    for (const auto& [model, block] : held) {
      if (model->weights_) model->Release(block);
    }
  });
  // Bound parameters are held too, or fetching a later argument could evict them.
  const auto hold = [&](const at::Tensor& tensor) {
    const std::optional<Found> found = Find(tensor);
    if (!found || found->model->gathered_[found->param]) return;
    ShardedModel& model = *found->model;
    const BlockId block = model.layout_->BlockOf(found->param);
    model.ReleaseLingering();
    model.NotePass(false);
    model.Hold(block);
    held.emplace_back(found->model, block);
    if (!lend) return;
    const UnitId unit = model.place(found->param).unit;
    model.lent_.push_back(model.weights_->buffer(unit));
  };
  ForEachTensor(args, hold);
  ForEachTensor(kwargs, hold);
  return function(*args, **kwargs);
}

c10::Storage ShardedModel::Fetch(UnitId unit) {
  ReleaseLeftovers();
  NotePass(false);
  NoteBackwardIn(layout_->units[unit].name);
  const auto turn = TakeTurn();
  const BlockId block = layout_->units[unit].block;
  weights().Acquire(block);
  weights_->Release(block);
  return StorageOfUnit(unit);
}

bool ShardedModel::IsCurrent(const Lease& lease) const {
  return weights_ && weights_->buffer(lease.unit) == lease.buffer;
}

void ShardedModel::Gather(const std::vector<ParamId>& params) {
  const c10::InferenceMode normal_tensors(false);
  const c10::Device device = runtime_->torch_device();
  const auto turn = TakeTurn();
  ReleaseLingering();
  for (const ParamId param : params) {
    if (gathered_.at(param)) continue;
    const ParamInfo& info = layout_->model.params[param];
    const int64_t bytes = info.numel * info.element_bytes;
    const Buffer copy = BufferOf(at::empty({bytes}, at::dtype(at::kByte).device(device)));
    weights().Gather(param, copy.get());
    params_[param].Bind(StorageOf({copy, {}}, bytes, device), 0);
    gathered_[param] = true;
    --not_gathered_[layout_->BlockOf(param)];
  }
}

void ShardedModel::Partition(const std::vector<ParamId>& params, bool write) {
  if (write) WriteShards(params);
  for (const ParamId param : params) {
    if (!gathered_.at(param)) continue;
    gathered_[param] = false;
    const BlockId block = layout_->BlockOf(param);
    ++not_gathered_[block];
    params_[param].Unbind();
    // A graph that saved the parameter itself needs it whole, like a block that is in use.
    const bool needed = weights().coordinator().in_use(block) || params_[param].Referenced();
    if (needed && !weights_->writing()) {
      Hold(block);
      Release(block);
    }
  }
}

void ShardedModel::PartitionAll() {
  ReleaseLingering();
  // A KeyboardInterrupt skips a module's forward hooks, and so leaves calls open.
  while (!calls_.empty()) EndCall(calls_.size() - 1);
  for (const BlockId block : std::exchange(persistent_, {})) weights().Release(block);
  persistent_bound_ = false;
  lent_.clear();
  lingering_.clear();
  for (ParamId param = 0; param < std::ssize(params_); ++param) {
    if (gathered_[param]) ++not_gathered_[layout_->BlockOf(param)];
    gathered_[param] = false;
    if (params_[param].bound()) params_[param].Unbind();
  }
}

void ShardedModel::EvictAll() {
  const auto turn = TakeTurn();
  PartitionAll();
  weights().EvictIdle();
  weights_->ExposeAll();
}

void ShardedModel::Quiesce(const std::vector<ParamId>& params, const std::string& reason,
                           bool stale_graphs) {
  Weights& weights = this->weights();
  ReleaseLingering();
  std::vector<bool> written(layout_->units.size());
  for (const ParamId param : params) {
    const at::Tensor& tensor = params_.at(param).tensor();
    if (stale_graphs && !tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    const UnitId unit = place(param).unit;
    if (written[unit]) continue;
    written[unit] = true;
    for (const ParamId sibling : layout_->units[unit].params) {
      if (!gathered_[sibling] && params_[sibling].bound()) params_[sibling].Unbind();
    }
  }
  WithoutGil([&] { return weights.Quiesce(params, reason); });
}

void ShardedModel::Publish(const std::string& reason) {
  Weights& weights = this->weights();
  WithoutGil([&] { return weights.Publish(reason); });
  BindBlocksInUse();
}

void ShardedModel::AbandonWrite() {
  weights().AbandonWrite();
  BindBlocksInUse();
}

void ShardedModel::BindPersistent() {
  if (persistent_bound_ || weights().writing()) return;
  for (BlockId block = 0; block < std::ssize(layout_->blocks); ++block) {
    if (!layout_->blocks[block].persistent) continue;
    Hold(block);
    persistent_.push_back(block);
  }
  persistent_bound_ = true;
}

void ShardedModel::CheckShards() const {
  if (const std::optional<ParamId> moved = shards_.FindMoved()) {
    TORCH_CHECK(
        false, "freestep: the shard (ds_tensor) of ", layout_->model.params[*moved].name,
        " was moved to other memory, where other ranks cannot read it. Change it in place.");
  }
}

Weights& ShardedModel::weights() {
  TORCH_CHECK(weights_, "freestep: this engine was destroyed, or a later one took over its model");
  return *weights_;
}

std::unique_lock<std::recursive_mutex> ShardedModel::TakeTurn() {
  std::unique_lock lock(turn_, std::try_to_lock);
  if (!lock) WithoutGil([&] { lock.lock(); });
  return lock;
}

void ShardedModel::WriteShards(const std::vector<ParamId>& params) {
  std::vector<std::pair<ParamId, at::Tensor>> values;
  for (const ParamId param : params) {
    if (!params_.at(param).bound()) continue;
    const at::Tensor& tensor = params_[param].tensor();
    const ParamInfo& info = layout_->model.params[param];
    TORCH_CHECK(tensor.numel() == info.numel, "freestep: ", info.name, " has ", tensor.numel(),
                " elements, but was sharded with ", info.numel);
    values.emplace_back(param, tensor.tensor_data().reshape(-1));
  }
  const std::string reason = "a write to gathered parameters";
  Quiesce(params, reason, false);
  for (const auto& [param, whole] : values) shards_.Store(param, whole);
  Publish(reason);
}

void ShardedModel::NotePass(bool outermost_call) {
  const bool backward = InBackward();
  const bool was_backward = weights().coordinator().pass() == Pass::kBackward;
  if (backward) {
    if (!was_backward) weights_->BeginPass(Pass::kBackward);
  } else if (outermost_call || was_backward) {
    weights_->BeginPass(c10::GradMode::is_enabled() ? Pass::kForward : Pass::kInference);
  }
}

void ShardedModel::Hold(BlockId block) {
  const auto turn = TakeTurn();
  weights().Acquire(block);
  try {
    Bind(block);
  } catch (...) {
    Release(block);
    throw;
  }
}

void ShardedModel::Release(BlockId block) {
  const auto turn = TakeTurn();
  weights_->Release(block);
  if (weights_->coordinator().in_use(block)) return;
  for (const UnitId unit : layout_->blocks[block].units) {
    for (const ParamId param : layout_->units[unit].params) {
      if (gathered_[param]) continue;
      if (params_[param].Referenced()) {
        lingering_[param] = params_[param].version();
      } else {
        params_[param].Unbind();
      }
    }
  }
}

void ShardedModel::Bind(BlockId block) {
  for (const UnitId unit : layout_->blocks[block].units) {
    const c10::Storage storage = StorageOfUnit(unit);
    for (const ParamId param : layout_->units[unit].params) {
      if (!params_[param].bound()) params_[param].Bind(storage, place(param).offset);
    }
  }
}

void ShardedModel::BindBlocksInUse() {
  if (weights_->writing()) return;
  for (BlockId block = 0; block < std::ssize(layout_->blocks); ++block) {
    if (weights_->coordinator().in_use(block)) Bind(block);
  }
}

void ShardedModel::ReleaseLingering() {
  std::optional<ParamId> written;
  std::erase_if(lingering_, [&](const auto& entry) {
    const auto& [param, version] = entry;
    ShardedParameter& parameter = params_[param];
    const bool in_use = weights().coordinator().in_use(layout_->BlockOf(param));
    if (in_use || gathered_[param] || !parameter.bound()) return true;
    if (parameter.version() != version) {
      written = param;
    } else if (parameter.Referenced()) {
      return false;
    }
    parameter.Unbind();
    return true;
  });
  if (!written) return;
  weights_->EvictIdle();
  TORCH_CHECK(false, "freestep: ", layout_->model.params[*written].name,
              " was changed through a view, which changes only a copy on this rank. Change it "
              "inside deepspeed.zero.GatheredParameters(..., modifier_rank=0).");
}

void ShardedModel::ReleaseLeftovers() {
  lent_.clear();
  ReleaseLingering();
}

void ShardedModel::EndCall(size_t index) {
  const Call call = std::move(calls_[index]);
  calls_.erase(calls_.begin() + static_cast<ptrdiff_t>(index));
  for (const BlockId block : call.held) Release(block);
  if (call.thread != std::this_thread::get_id()) return;
  --open_calls;
  if (call.pushed_hooks) PopSavedTensorHooks();
}

c10::Storage ShardedModel::StorageOfUnit(UnitId unit) {
  return StorageOf({weights_->buffer(unit), weak_from_this(), unit}, layout_->units[unit].bytes,
                   runtime_->torch_device());
}

}  // namespace freestep
