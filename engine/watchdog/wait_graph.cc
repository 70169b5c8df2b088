#include "engine/watchdog/wait_graph.h"

#include <algorithm>
#include <set>

namespace freestep::watchdog {
namespace {

// A broadcast can let one rank go before the last has come. Such a wait is over within this time.
constexpr double kSettledSeconds = 0.3;

}  // namespace

WaitGraph::WaitGraph(std::span<const Snapshot> ranks)
    : by_number_(ranks.empty() ? 0 : ranks[0].world) {
  for (const Snapshot& rank : ranks) {
    by_number_.at(rank.rank) = &rank;
    for (const Channel& channel : rank.channels) {
      Group& group = GroupOf(channel);
      group.channels[rank.rank] = &channel;
      group.background |= channel.background;
    }
  }
  for (const Snapshot& rank : ranks) AddWaits(rank);
  FindStuck();
}

WaitGraph::Group& WaitGraph::GroupOf(const Channel& channel) {
  Group& group = groups_[{channel.name, channel.members}];
  if (group.members.empty()) {
    group.members = ParseRanks(channel.members, static_cast<int>(by_number_.size()));
  }
  return group;
}

const WaitGraph::Meeting& WaitGraph::MeetingOf(const Channel& channel, uint64_t number) {
  Group& group = GroupOf(channel);
  const Meeting*& known = group.meetings[number];
  if (known != nullptr) return *known;
  Meeting& meeting = meetings_.emplace_back();
  meeting.on_device = channel.on_device;
  for (const int member : group.members) {
    const Snapshot* rank = by_number_[member];
    const auto own = group.channels.find(member);
    const bool recorded = own != group.channels.end();
    const bool unknown =
        rank == nullptr || (rank->incomplete && (!recorded || channel.between_two));
    if (!unknown && (!recorded || own->second->launched < number)) {
      meeting.missing.push_back(member);
    }
  }
  return *(known = &meeting);
}

void WaitGraph::AddWaits(const Snapshot& rank) {
  const auto add = [&](const Channel& channel, const Call& call, bool blocks_host) {
    const Meeting& meeting = MeetingOf(channel, call.number);
    if (meeting.missing.empty()) return false;
    const bool provable =
        !GroupOf(channel).background && !rank.unreachable && call.age >= kSettledSeconds;
    waits_.push_back({&rank, &call, &meeting, blocks_host, provable});
    return true;
  };
  for (const Channel& channel : rank.channels) {
    for (const Call& call : channel.calls) {
      if (call.awaited && add(channel, call, false)) break;
    }
  }
  if (rank.wait_channel >= 0) add(rank.channels[rank.wait_channel], rank.wait, true);
}

// Starts from nobody, and frees each rank whose waits the free ranks can end. A rank whose compute
// stream waits can still make calls on the host, but none that has to wait for that stream.
void WaitGraph::FindStuck() {
  const size_t world = by_number_.size();
  std::vector<std::vector<const Wait*>> waits_of(world);
  for (const Wait& wait : waits_) {
    if (wait.provable) waits_of[wait.rank->rank].push_back(&wait);
  }
  std::vector<bool> host_free(world);
  std::vector<bool> device_free(world);
  std::map<const Meeting*, size_t> free_members;  // at the start of `missing`
  const auto can_end = [&](const Wait* wait) {
    const Meeting& meeting = *wait->meeting;
    const std::vector<bool>& free = meeting.on_device ? device_free : host_free;
    size_t& count = free_members[&meeting];
    while (count < meeting.missing.size() && free[meeting.missing[count]]) ++count;
    return count == meeting.missing.size();
  };
  const auto gone = [&](size_t rank) {
    return by_number_[rank] != nullptr && by_number_[rank]->gone();
  };
  // In both directions by turns, so that a chain of ranks takes few rounds.
  for (bool freed = true, upwards = true; std::exchange(freed, false); upwards = !upwards) {
    for (size_t turn = 0; turn < world; ++turn) {
      const size_t rank = upwards ? turn : world - 1 - turn;
      if (device_free[rank] || gone(rank)) continue;
      const bool host = std::ranges::all_of(
          waits_of[rank], [&](const Wait* wait) { return !wait->blocks_host || can_end(wait); });
      device_free[rank] = host && std::ranges::all_of(waits_of[rank], can_end);
      freed |= device_free[rank] || host != host_free[rank];
      host_free[rank] = host;
    }
  }
  for (size_t rank = 0; rank < world; ++rank) {
    if (device_free[rank] || gone(rank)) continue;
    stuck_.push_back(**std::ranges::find_if_not(waits_of[rank], can_end));
  }
}

WaitGraph::Disagreement WaitGraph::FirstDisagreement(bool (*same)(const Call&, const Call&)) const {
  for (const auto& [key, group] : groups_) {
    std::map<uint64_t, const Call*> seen;
    std::set<uint64_t> differing;
    for (const auto& [rank, channel] : group.channels) {
      if (channel->between_two) break;
      for (const Call& call : channel->calls) {
        const Call& first = *seen.try_emplace(call.number, &call).first->second;
        if (!same(first, call)) differing.insert(call.number);
      }
    }
    if (differing.empty()) continue;
    Disagreement calls;
    for (const auto& [rank, channel] : group.channels) {
      const auto call = std::ranges::find(channel->calls, *differing.begin(), &Call::number);
      if (call != channel->calls.end()) calls.emplace_back(by_number_[rank], &*call);
    }
    return calls;
  }
  return {};
}

WaitGraph::Disagreement WaitGraph::FirstMismatch() const {
  return FirstDisagreement([](const Call& one, const Call& other) {
    // A text is empty if the record had no room for it.
    const bool named_alike = one.what == other.what || one.what.empty() || other.what.empty();
    return named_alike && one.bytes == other.bytes && one.root == other.root;
  });
}

WaitGraph::Disagreement WaitGraph::FirstDivergence() const {
  return FirstDisagreement([](const Call& one, const Call& other) {
    return one.route == other.route || one.route_size < 0 || other.route_size < 0;
  });
}

}  // namespace freestep::watchdog
