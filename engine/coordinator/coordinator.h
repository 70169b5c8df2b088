#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <vector>

#include "engine/layout/pass.h"
#include "engine/layout/units.h"

namespace freestep {

// In elements. The blocks in use and one prefetch are resident even if they exceed it.
struct Budget {
  int64_t resident = 0;  // without persistent blocks
  // How far to look ahead, beyond the next block. With none, not even that is prefetched.
  std::optional<int64_t> prefetch = 0;
};

struct Action {
  enum class Kind : uint8_t { kFetch, kEvict };
  Kind kind;
  UnitId unit;

  bool operator==(const Action&) const = default;
};

struct CoordinatorStats {
  int64_t fetched = 0;        // elements
  int64_t prefetch_hits = 0;  // uses of a block that had been prefetched
  int64_t misses = 0;         // uses of a block that was neither resident nor prefetched
  int64_t over_budget = 0;    // uses that found no room for their block
  int64_t peak_resident = 0;
};

// Decides what is resident on this rank: events in, actions out. It knows nothing of other ranks,
// and its predictions affect speed alone. The caller carries out the actions in order.
class Coordinator {
 public:
  // A unit for which `is_referenced` holds is never evicted for room. `layout` outlives this.
  Coordinator(const Layout& layout, Budget budget, std::function<bool(UnitId)> is_referenced);

  void BeginPass(Pass pass);
  Pass pass() const { return pass_; }

  // After the actions, `block` is resident, and stays so until as many calls of Release.
  std::vector<Action> Acquire(BlockId block);
  void Release(BlockId block);
  bool in_use(BlockId block) const { return blocks_[block].holds > 0; }

  // Evicts `unit` whoever uses it, because its shards are about to change.
  std::vector<Action> Drop(UnitId unit);
  // Fetches what Drop took from the blocks in use.
  std::vector<Action> Restore();

  const CoordinatorStats& stats() const { return stats_; }

 private:
  static constexpr BlockId kNone = -1;

  struct BlockState {
    int holds = 0;
    int resident_units = 0;
    int64_t used_in_pass = -1;
    int64_t touched_in_pass = -1;
    int64_t wanted_at = -1;  // the last advance whose look-ahead had it
    bool prefetched = false;
    std::list<BlockId>::iterator position;  // in recency_, while any unit is resident
    std::array<BlockId, 3> successor{kNone, kNone, kNone};  // by kind of pass
  };

  void Advance(BlockId block, std::vector<Action>& actions);
  std::vector<BlockId> LookAhead(BlockId block);
  int64_t Missing(BlockId block) const;
  bool MakeRoom(int64_t numel, std::vector<Action>& actions);
  BlockId ChooseVictim() const;
  bool Evictable(BlockId block) const;
  void Fetch(BlockId block, std::vector<Action>& actions);
  void Evict(UnitId unit, std::vector<Action>& actions);
  void Touch(BlockId block);

  const Layout& layout_;
  Budget budget_;
  std::function<bool(UnitId)> is_referenced_;
  std::vector<BlockState> blocks_;
  std::vector<bool> resident_;  // by unit
  std::list<BlockId> recency_;  // oldest first, without persistent blocks
  Pass pass_ = Pass::kForward;
  int64_t passes_ = 0;
  int64_t advances_ = 0;
  BlockId previous_ = kNone;
  int64_t resident_numel_ = 0;
  int64_t held_numel_ = 0;
  CoordinatorStats stats_;
};

}  // namespace freestep
