#include "engine/gradients/gradients.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace freestep {
namespace {

// Buckets on their way while the next one fills.
constexpr size_t kMostPending = 1;

}  // namespace

std::unique_ptr<Gradients> Gradients::Create(std::shared_ptr<const Layout> layout, SumPlan plan,
                                             int64_t bucket_numel, const std::string& name,
                                             Device& device, Transport& transport) {
  const Purpose purpose{absl::StrCat("the set-up of the gradients of ", name),
                        Mix(Digest(layout->model), plan.stripes.Digest())};
  auto sums = transport.Allocate(plan.region_bytes, purpose);
  std::unique_ptr<Gradients> gradients(
      new Gradients(std::move(layout), std::move(plan), bucket_numel, device, transport));
  gradients->name_ = name;
  gradients->sums_ = std::move(sums);
  return gradients;
}

Gradients::Gradients(std::shared_ptr<const Layout> layout, SumPlan plan, int64_t bucket_numel,
                     Device& device, Transport& transport)
    : layout_(std::move(layout)),
      plan_(std::move(plan)),
      device_(device),
      transport_(transport),
      bucketer_(*layout_, bucket_numel) {}

Gradients::~Gradients() {
  for (const Bucket& bucket : pending_) bucket.added->Finish();
  partition_ = nullptr;
  device_.Trim(0);
}

void Gradients::Add(Gradient gradient) {
  state_ = State::kAdding;
  const bool full = bucketer_.Count(gradient.param);
  open_.push_back(std::move(gradient));
  if (full) Send();
}

void Gradients::EndBackward() {
  state_ = State::kAdding;
  bucketer_.EndBackward();
  Send();
}

Buffer Gradients::Settle() { return Settle("the optimizer step"); }

void Gradients::Clear() {
  if (state_ != State::kSettled) Settle("zero_grad");
  state_ = State::kClear;
  partition_ = nullptr;
  // Otherwise Collect has left the sums at zero.
  if (!plan_.in_place) return;
  device_.compute().Zero({{sums_->local(), plan_.region_bytes}});
  transport_.Fence({absl::StrCat("the clearing of the gradients of ", name_)});
}

void Gradients::Discard() {
  if (state_ != State::kClear) Clear();
}

void Gradients::Send() {
  if (open_.empty()) return;
  std::vector<Contribution> parts;
  for (const Gradient& gradient : open_) {
    const auto add = [&](int owner, int64_t remote, int64_t first, int64_t count) {
      if (plan_.summing == Summing::kLocally) {
        remote += std::exchange(owner, transport_.rank()) * plan_.stripes.bytes();
      }
      const std::byte* from = gradient.data.get() + first * SizeOf(gradient.dtype);
      parts.push_back({owner, remote, from, gradient.dtype, gradient.scale, count});
    };
    plan_.stripes.ForEachPiece(gradient.param, 0, layout_->model.params[gradient.param].numel, add);
  }
  pending_.push_back({std::exchange(open_, {}), transport_.Add(*sums_, parts)});
  Retire(kMostPending);
}

void Gradients::Retire(size_t most_pending) {
  while (!pending_.empty() && (pending_.size() > most_pending || pending_.front().added->Done())) {
    pending_.front().added->Wait();
    pending_.pop_front();
  }
}

Buffer Gradients::Settle(const std::string& reason) {
  if (state_ == State::kSettled) return partition_;
  EndBackward();
  Retire(0);
  const Purpose purpose{absl::StrCat(reason, " of ", name_)};
  if (plan_.in_place) {
    partition_ = Buffer(sums_, sums_->local());
    transport_.Fence(purpose);
  } else {
    if (!partition_) {
      const int64_t bytes = plan_.partition_numel * SizeOf(DType::kFloat32);
      partition_ = device_.Allocate(bytes);
      device_.compute().Zero({{partition_.get(), bytes}});
    }
    transport_.Collect(*sums_, plan_.collect, partition_.get(), purpose);
  }
  state_ = State::kSettled;
  return partition_;
}

}  // namespace freestep
