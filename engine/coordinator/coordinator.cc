#include "engine/coordinator/coordinator.h"

#include <algorithm>
#include <utility>

namespace freestep {

Coordinator::Coordinator(const Layout& layout, Budget budget,
                         std::function<bool(UnitId)> is_referenced)
    : layout_(layout),
      budget_(budget),
      is_referenced_(std::move(is_referenced)),
      blocks_(layout.blocks.size()),
      resident_(layout.units.size()) {}

void Coordinator::BeginPass(Pass pass) {
  // Passes of one kind form a chain, so that a decode step prefetches the start of the next.
  if (pass != pass_) previous_ = kNone;
  pass_ = pass;
  ++passes_;
}

std::vector<Action> Coordinator::Acquire(BlockId block) {
  std::vector<Action> actions;
  BlockState& state = blocks_[block];
  ++state.holds;
  if (layout_.blocks[block].persistent) {
    Fetch(block, actions);
    return actions;
  }
  if (state.holds == 1) held_numel_ += layout_.blocks[block].numel;
  // Backward returns to a block for each saved weight. Only the first visit says what comes next.
  if (state.used_in_pass != passes_ || state.prefetched || Missing(block) > 0) {
    Advance(block, actions);
  }
  Touch(block);
  return actions;
}

void Coordinator::Release(BlockId block) {
  if (--blocks_[block].holds == 0 && !layout_.blocks[block].persistent) {
    held_numel_ -= layout_.blocks[block].numel;
  }
}

std::vector<Action> Coordinator::Drop(UnitId unit) {
  std::vector<Action> actions;
  Evict(unit, actions);
  return actions;
}

std::vector<Action> Coordinator::Restore() {
  std::vector<Action> actions;
  for (BlockId block = 0; block < std::ssize(blocks_); ++block) {
    if (in_use(block)) Fetch(block, actions);
  }
  return actions;
}

void Coordinator::Advance(BlockId block, std::vector<Action>& actions) {
  if (previous_ != kNone && previous_ != block) {
    blocks_[previous_].successor[std::to_underlying(pass_)] = block;
  }
  previous_ = block;
  blocks_[block].used_in_pass = passes_;
  const bool prefetched = std::exchange(blocks_[block].prefetched, false);

  std::vector<BlockId> ahead = LookAhead(block);
  // Live references may take the room that the look-ahead counted on. Its far end then gives way.
  const auto make_room = [&](int64_t numel, size_t keep_ahead) {
    while (!MakeRoom(numel, actions)) {
      if (ahead.size() <= keep_ahead) return false;
      blocks_[ahead.back()].wanted_at = -1;
      ahead.pop_back();
    }
    return true;
  };
  const int64_t missing = Missing(block);
  if (missing > 0) ++stats_.misses;
  if (missing == 0 && prefetched) ++stats_.prefetch_hits;
  if (!make_room(missing, 1)) ++stats_.over_budget;
  Fetch(block, actions);
  for (size_t index = 0; index < ahead.size(); ++index) {
    const BlockId next = ahead[index];
    if (const int64_t numel = Missing(next); numel > 0) {
      if (!make_room(numel, index + 1) && index > 0) break;
      Fetch(next, actions);
      blocks_[next].prefetched = true;
    }
  }
}

// The blocks expected after `block`, which are thereby kept from eviction until the next advance.
std::vector<BlockId> Coordinator::LookAhead(BlockId block) {
  blocks_[block].wanted_at = ++advances_;
  if (!budget_.prefetch) return {};
  const int64_t limit = std::min(*budget_.prefetch, budget_.resident - held_numel_);
  std::vector<BlockId> ahead;
  for (int64_t numel = 0;;) {
    block = blocks_[block].successor[std::to_underlying(pass_)];
    if (block == kNone || blocks_[block].wanted_at == advances_) return ahead;
    numel += layout_.blocks[block].numel;
    if (!ahead.empty() && numel > limit) return ahead;
    blocks_[block].wanted_at = advances_;
    ahead.push_back(block);
  }
}

int64_t Coordinator::Missing(BlockId block) const {
  int64_t numel = 0;
  for (const UnitId unit : layout_.blocks[block].units) {
    // An empty unit still needs its buffer.
    if (!resident_[unit]) numel += std::max<int64_t>(layout_.units[unit].numel, 1);
  }
  return numel;
}

bool Coordinator::MakeRoom(int64_t numel, std::vector<Action>& actions) {
  while (resident_numel_ + numel > budget_.resident) {
    const BlockId victim = ChooseVictim();
    if (victim == kNone) return false;
    for (const UnitId unit : layout_.blocks[victim].units) Evict(unit, actions);
  }
  return true;
}

// The block needed farthest ahead. Training retraces its steps, so that is the oldest. Inference
// goes round, so it is the newest, unless some block has dropped out of the round.
BlockId Coordinator::ChooseVictim() const {
  const auto evictable = [this](BlockId block) { return Evictable(block); };
  const auto oldest = std::ranges::find_if(recency_, evictable);
  if (oldest == recency_.end()) return kNone;
  if (pass_ != Pass::kInference || blocks_[*oldest].touched_in_pass < passes_ - 1) return *oldest;
  return *std::ranges::find_if(recency_.rbegin(), recency_.rend(), evictable);
}

bool Coordinator::Evictable(BlockId block) const {
  return !in_use(block) && blocks_[block].wanted_at != advances_ &&
         std::ranges::none_of(layout_.blocks[block].units, std::cref(is_referenced_));
}

void Coordinator::Fetch(BlockId block, std::vector<Action>& actions) {
  BlockState& state = blocks_[block];
  const bool counted = !layout_.blocks[block].persistent;
  for (const UnitId unit : layout_.blocks[block].units) {
    if (resident_[unit]) continue;
    resident_[unit] = true;
    actions.push_back({Action::Kind::kFetch, unit});
    stats_.fetched += layout_.units[unit].numel;
    if (!counted) continue;
    if (state.resident_units++ == 0) state.position = recency_.insert(recency_.end(), block);
    resident_numel_ += layout_.units[unit].numel;
  }
  if (counted) Touch(block);
  stats_.peak_resident = std::max(stats_.peak_resident, resident_numel_);
}

void Coordinator::Evict(UnitId unit, std::vector<Action>& actions) {
  if (!resident_[unit]) return;
  resident_[unit] = false;
  actions.push_back({Action::Kind::kEvict, unit});
  const BlockId block = layout_.units[unit].block;
  if (layout_.blocks[block].persistent) return;
  resident_numel_ -= layout_.units[unit].numel;
  if (--blocks_[block].resident_units == 0) recency_.erase(blocks_[block].position);
}

void Coordinator::Touch(BlockId block) {
  blocks_[block].touched_in_pass = passes_;
  recency_.splice(recency_.end(), recency_, blocks_[block].position);
}

}  // namespace freestep
