#include "engine/coordinator/weights.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "engine/error.h"

namespace freestep {

std::unique_ptr<Weights> Weights::Create(std::shared_ptr<const Layout> layout,
                                         const Options& options, Device& device,
                                         Transport& transport) {
  std::unique_ptr<Weights> weights(new Weights(std::move(layout), options, device, transport));
  const Model& model = weights->layout_->model;
  Stripes& stripes = weights->stripes_;
  const auto append = [&](std::span<const ParamId> run) {
    stripes.Align();
    for (const ParamId param : run) {
      stripes.Append(param, model.params[param].numel, model.params[param].element_bytes);
    }
  };
  for (const std::vector<ParamId>& run : options.contiguous) append(run);
  for (ParamId param = 0; param < std::ssize(model.params); ++param) {
    if (!stripes.contains(param)) append({&param, 1});
    const Place& place = weights->layout_->places[param];
    stripes.AppendSegments(param, 0, model.params[param].numel, place.offset,
                           weights->units_[place.unit].extent.table);
  }
  ShardSpec spec{.bytes = stripes.bytes(),
                 .whole_digest = Digest(*weights->layout_),
                 .offload = options.offload};
  for (UnitId id = 0; id < std::ssize(weights->units_); ++id) {
    const Unit& unit = weights->layout_->units[id];
    Extent& extent = weights->units_[id].extent;
    extent.label = "freestep: fetch " + unit.name;
    extent.start = spec.whole_bytes;
    extent.bytes = unit.bytes;
    extent.index = id;
    spec.extents.push_back(stripes.RangesOf(unit.params));
    spec.whole_bytes += Aligned(unit.bytes);
    weights->open_writes_.back().insert(id);
  }
  // For Gather.
  for (ParamId param = 0; param < std::ssize(model.params); ++param) {
    spec.extents.push_back(stripes.RangesOf({&param, 1}));
  }
  const uint64_t digest = Mix(Digest(model), stripes.Digest());
  weights->shards_ = transport.AllocateShards(spec, {"the set-up of " + options.name, digest});
  return weights;
}

Weights::Weights(std::shared_ptr<const Layout> layout, const Options& options, Device& device,
                 Transport& transport)
    : layout_(std::move(layout)),
      device_(device),
      transport_(transport),
      name_(options.name),
      stripes_(transport.world()),
      units_(layout_->units.size()),
      // With no prefetch, decoding reuses one buffer, which stays in the cache where two would not.
      coordinator_(
          *layout_,
          {.resident = options.budget.resident,
           .prefetch = transport.prefetching_pays() ? options.budget.prefetch : std::nullopt},
          [this](UnitId unit) { return units_[unit].buffer.use_count() > 1; }) {}

Weights::~Weights() {
  for (const UnitState& unit : units_) {
    if (unit.arrival) unit.arrival->Finish();
  }
  units_.clear();
  device_.Trim(0);
}

Buffer Weights::shard(ParamId param) const {
  std::byte* start = shards_->offloaded() != nullptr ? shards_->offloaded() : shards_->local();
  return {shards_, start + stripes_.offset(param)};
}

void Weights::BeginPass(Pass pass) {
  coordinator_.BeginPass(pass);
  transport_.BeginPass(*shards_, pass);
}

void Weights::Acquire(BlockId block) {
  const std::vector<UnitId>& units = layout_->blocks[block].units;
  if (writing()) {
    const ParamInfo& param = layout_->model.params[layout_->units[units[0]].params[0]];
    throw Error(
        "the weights around ", param.name,
        " were used during an optimizer step or a checkpoint load. Use them before or after it.");
  }
  absl::Cleanup release = [&] { Release(block); };
  const std::vector<Action> actions = coordinator_.Acquire(block);
  Apply(actions);
  for (const UnitId unit : units) transport_.Use(*shards_, unit);
  if (!actions.empty()) {
    const auto waiting = transport_.meter().Waiting();
    transport_.Flush();
  }
  for (const UnitId unit : units) Await(unit);
  std::move(release).Cancel();
}

void Weights::Gather(ParamId param, std::byte* to) {
  const ParamInfo& info = layout_->model.params[param];
  const Place& place = layout_->places[param];
  Extent extent{.label = "freestep: gather " + info.name,
                .start = units_[place.unit].extent.start + place.offset,
                .bytes = info.numel * info.element_bytes,
                .table = {},
                .index = static_cast<int>(units_.size()) + param};
  stripes_.AppendSegments(param, 0, info.numel, 0, extent.table);
  transport_.meter().weight_bytes += extent.bytes;
  const auto waiting = transport_.meter().Waiting();
  transport_.Await(transport_.Fetch(*shards_, extent, to));
}

void Weights::EvictIdle() {
  for (UnitId unit = 0; unit < std::ssize(units_); ++unit) {
    if (coordinator_.in_use(layout_->units[unit].block)) continue;
    Apply(coordinator_.Drop(unit));
  }
  device_.Trim(0);
}

void Weights::ExposeAll() {
  for (const UnitState& unit : units_) transport_.Expose(*shards_, unit.extent);
  device_.compute().Synchronize();
}

void Weights::Quiesce(std::span<const ParamId> params, const std::string& reason) {
  uint64_t digest = 0;
  std::set<UnitId> written;
  for (const ParamId param : params) {
    digest = Mix(digest, param);
    const UnitId unit = layout_->places[param].unit;
    written.insert(unit);
    Apply(coordinator_.Drop(unit));
  }
  Fence({absl::StrCat(reason, " of ", name_), digest});
  open_writes_.push_back(std::move(written));
  // An optimizer step is about to need the room.
  device_.Trim(Device::kSlackBytes);
}

void Weights::Publish(const std::string& reason) {
  ExposeWritten();
  Fence({absl::StrCat("the end of ", reason, " of ", name_)});
  Resume();
}

void Weights::AbandonWrite() {
  ExposeWritten();
  Resume();
}

void Weights::Fence(const Purpose& purpose) {
  const auto waiting = transport_.meter().Waiting();
  transport_.Fence(purpose);
}

void Weights::ExposeWritten() {
  for (const UnitId unit : open_writes_.back()) transport_.Expose(*shards_, units_[unit].extent);
}

void Weights::Resume() {
  open_writes_.pop_back();
  if (writing()) return;
  const std::vector<Action> fetches = coordinator_.Restore();
  Apply(fetches);
  for (const Action& fetch : fetches) Await(fetch.unit);
}

void Weights::Apply(const std::vector<Action>& actions) {
  if (failure_) std::rethrow_exception(failure_);
  try {
    for (const Action& action : actions) {
      UnitState& unit = units_[action.unit];
      if (action.kind == Action::Kind::kFetch) {
        unit.buffer = device_.Allocate(layout_->units[action.unit].bytes);
        unit.arrival = transport_.Fetch(*shards_, unit.extent, unit.buffer.get());
        transport_.meter().weight_bytes += unit.extent.bytes;
      } else {
        // A prefetch that nobody used may still be writing.
        Await(action.unit);
        unit.buffer = nullptr;
      }
    }
  } catch (...) {
    failure_ = std::current_exception();
    throw;
  }
}

void Weights::Await(UnitId unit) {
  // Asked for in any case, since the model may have changed streams.
  device_.compute();
  if (!units_[unit].arrival) return;
  const auto waiting = transport_.meter().Waiting();
  // It stays if the wait fails, so that no later use takes the unit for whole.
  transport_.Await(units_[unit].arrival);
  units_[unit].arrival = nullptr;
}

}  // namespace freestep
