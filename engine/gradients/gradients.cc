#include "engine/gradients/gradients.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

namespace freestep {

std::unique_ptr<Gradients> Gradients::Create(std::shared_ptr<const Layout> layout, SumPlan plan,
                                             int64_t bucket_numel, const std::string& name,
                                             Device& device, Transport& transport) {
  const Purpose purpose{absl::StrCat("the set-up of the gradients of ", name),
                        Mix(Digest(layout->model), plan.stripes.Digest())};
  std::unique_ptr<Gradients> gradients(
      new Gradients(std::move(layout), std::move(plan), bucket_numel, device, transport));
  const SumPlan& sums = gradients->plan_;
  SumSpec spec{.bytes = sums.stripes.bytes(),
               .collect = sums.collect,
               .local = sums.summing == Summing::kLocally,
               .fp32_only = sums.fp32_only,
               .offload = sums.offload && sums.summing == Summing::kAtOwners};
  for (BucketId bucket = 0; bucket < gradients->bucketer_.size(); ++bucket) {
    spec.buckets.push_back(sums.stripes.RangesOf(gradients->bucketer_.params(bucket)));
  }
  gradients->name_ = name;
  gradients->sums_ = transport.AllocateSums(spec, purpose);
  if (sums.offload && !gradients->in_place() && device.accelerator() != nullptr) {
    gradients->pinned_partition_ = HostBuffer::Allocate(
        device, sums.partition_numel * SizeOf(DType::kFloat32), "offload_optimizer");
  }
  return gradients;
}

Gradients::Gradients(std::shared_ptr<const Layout> layout, SumPlan plan, int64_t bucket_numel,
                     Device& device, Transport& transport)
    : layout_(std::move(layout)),
      plan_(std::move(plan)),
      device_(device),
      transport_(transport),
      bucketer_(*layout_, plan_.stripes, std::max(bucket_numel, transport.least_bucket_numel())),
      open_(bucketer_.size()) {}

Gradients::~Gradients() {
  for (const Bucket& bucket : pending_) bucket.added->Finish();
  partition_ = nullptr;
  device_.Trim(0);
}

void Gradients::Add(Gradient gradient) {
  state_ = State::kAdding;
  const ParamId param = gradient.param;
  // The adds of one bucket run in parallel.
  if (bucketer_.Holds(param)) Send({bucketer_.BucketOf(param)});
  open_[bucketer_.BucketOf(param)].gradients.push_back(std::move(gradient));
  Send(bucketer_.Count(param));
}

void Gradients::EndBackward() {
  state_ = State::kAdding;
  Send(bucketer_.Open());
  transport_.EndBackward();
}

Buffer Gradients::Settle() { return Settle("the optimizer step"); }

void Gradients::Clear() {
  if (state_ != State::kSettled) Settle("zero_grad");
  state_ = State::kClear;
  partition_ = nullptr;
  // Otherwise Collect has left the sums at zero.
  if (!in_place()) return;
  device_.compute().Zero({{sums_->local(), plan_.stripes.bytes()}});
  const auto waiting = transport_.meter().Waiting();
  transport_.Fence({absl::StrCat("the clearing of the gradients of ", name_)});
}

void Gradients::Discard() {
  if (state_ != State::kClear) Clear();
}

void Gradients::Send(const std::vector<BucketId>& buckets) {
  if (buckets.empty()) return;
  for (const BucketId bucket : buckets) SendOne(bucket);
  const auto waiting = transport_.meter().Waiting();
  transport_.Flush();
  Retire(false);
}

void Gradients::SendOne(BucketId id) {
  Bucket bucket = std::exchange(open_[id], {});
  bucketer_.Empty(id);
  std::vector<Contribution> parts;
  for (const Gradient& gradient : bucket.gradients) {
    const auto add = [&](int owner, int64_t remote, int64_t first, int64_t count) {
      const std::byte* from = gradient.data.get() + first * SizeOf(gradient.dtype);
      parts.push_back({owner, remote, from, gradient.dtype, gradient.scale, count});
      bucket.bytes += count * SizeOf(gradient.dtype);
    };
    plan_.stripes.ForEachPiece(gradient.param, 0, layout_->model.params[gradient.param].numel, add);
  }
  const Unit& unit = layout_->units[layout_->places[bucket.gradients.back().param].unit];
  const std::string label = "freestep: add " + unit.name;
  const bool local = plan_.summing == Summing::kLocally;
  device_.Trace(label, local ? 0 : bucket.bytes, [&] {
    if (local) return AddLocally(parts);
    bucket.added = transport_.Add(*sums_, id, parts, label);
    transport_.meter().gradient_bytes += bucket.bytes;
    pending_bytes_ += bucket.bytes;
    pending_.push_back(std::move(bucket));
  });
}

// No other rank touches these sums between fences, so the add needs neither a lock nor a wait.
void Gradients::AddLocally(const std::vector<Contribution>& parts) {
  std::vector<AddOp> ops;
  ops.reserve(parts.size());
  for (const Contribution& part : parts) {
    std::byte* to = sums_->local() + part.owner * plan_.stripes.bytes() + part.remote;
    ops.push_back({part.from, part.dtype, part.scale, reinterpret_cast<float*>(to), part.count});
  }
  device_.compute().Add(std::move(ops));
}

void Gradients::Retire(bool all) {
  while (!pending_.empty()) {
    const Bucket& oldest = pending_.front();
    const bool too_much = pending_.size() > 1 && pending_bytes_ > device_.backlog_bytes();
    if (!all && !too_much && !oldest.added->Done()) return;
    oldest.added->Wait();
    pending_bytes_ -= oldest.bytes;
    pending_.pop_front();
  }
}

Buffer Gradients::Settle(const std::string& reason) {
  if (state_ == State::kSettled) return partition_;
  EndBackward();
  const auto waiting = transport_.meter().Waiting();
  Retire(true);
  const Purpose purpose{absl::StrCat(reason, " of ", name_)};
  if (in_place()) {
    partition_ = Buffer(sums_, sums_->offloaded() != nullptr ? sums_->offloaded() : sums_->local());
    transport_.Fence(purpose);
  } else {
    Collect(purpose);
  }
  state_ = State::kSettled;
  return partition_;
}

void Gradients::Collect(const Purpose& purpose) {
  const int64_t bytes = plan_.partition_numel * SizeOf(DType::kFloat32);
  const auto& [mapped, pinned] = pinned_partition_;
  const bool fresh = !partition_;
  if (fresh) partition_ = mapped ? Buffer(mapped, pinned) : device_.Allocate(bytes);
  std::byte* to = mapped ? mapped.get() : partition_.get();
  if (fresh) device_.compute().Zero({{to, bytes}});
  transport_.Collect(*sums_, to, purpose);
  if (plan_.summing == Summing::kLocally) {
    transport_.meter().gradient_bytes += bytes * transport_.world();
  }
}

}  // namespace freestep
