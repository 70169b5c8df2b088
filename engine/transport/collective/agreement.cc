#include "engine/transport/collective/agreement.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace freestep::collective {
namespace {

// A rank's oldest request for `item`.
template <class Pending>
auto Find(Pending& pending, const Item& item) {
  return std::ranges::find_if(pending, [&](const auto& each) { return each.second.item == item; });
}

}  // namespace

void Agreement::AddRegion(int region, int items) {
  regions_.insert({region, {.orders = {Order(items, false), Order(items, true)}}});
}

Decision Agreement::Decide(std::span<const Vote> votes) {
  Decision decision;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) Hear(ranks_[rank], votes[rank], decision);
  CompleteMeetings(decision);
  while (const std::optional<Item> item = Choose(AnyCanGoOn(decision))) {
    decision.runs.push_back(Take(*item));
  }
  if (!AnyCanGoOn(decision)) BreakImpasse(decision);
  for (Rank& rank : ranks_) {
    for (std::optional<Position>& latest : rank.latest) {
      if (decision.all_met || (latest && std::ranges::contains(decision.freed, latest->region))) {
        latest.reset();
      }
    }
  }
  for (const int32_t region : decision.freed) regions_.erase(region);
  return decision;
}

void Agreement::Hear(Rank& rank, const Vote& vote, Decision& decision) {
  rank.standing = vote.standing;
  for (const Edge& edge : vote.edges) {
    regions_.at(edge.region).orders.at(edge.backward).Learn(edge.from, edge.to);
  }
  for (const Request& request : vote.requests) {
    rank.pending[rank.requests++] = request;
    rank.latest[request.item.add] = request.position;
  }
  for (const int32_t region : vote.dropped) {
    if (++regions_.at(region).dropped_by == ranks_.size()) decision.freed.push_back(region);
  }
}

void Agreement::CompleteMeetings(Decision& decision) const {
  std::map<std::pair<State, uint64_t>, std::vector<size_t>> arrivals;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    const Vote::Standing& standing = ranks_[rank].standing;
    if (standing.parked()) arrivals[{standing.state, standing.meeting.digest}].push_back(rank);
  }
  decision.released.resize(ranks_.size());
  for (const auto& [key, members] : arrivals) {
    const Meeting& meeting = ranks_[members[0]].standing.meeting;
    if (std::ssize(members) != meeting.members) continue;
    decision.all_met = members.size() == ranks_.size();
    for (const size_t rank : members) {
      decision.released[rank] = true;
      if (ranks_[rank].standing.meeting.route != meeting.route) {
        decision.outlook = Decision::Outlook::kDiverged;
      }
    }
  }
}

bool Agreement::AnyCanGoOn(const Decision& decision) const {
  for (size_t at = 0; at < ranks_.size(); ++at) {
    const Rank& rank = ranks_[at];
    if (decision.released[at] || rank.standing.state == State::kRunning ||
        (rank.standing.state == State::kWaiting && !rank.pending.contains(rank.standing.awaited))) {
      return true;
    }
  }
  return false;
}

std::optional<Item> Agreement::Choose(bool ripe_only) const {
  std::map<Item, Position> wanted;
  for (const Rank& rank : ranks_) {
    for (const auto& [serial, request] : rank.pending) {
      Position& lowest = wanted.try_emplace(request.item, request.position).first->second;
      if (Before(request.position, lowest)) lowest = request.position;
    }
  }
  // Within one backward pass, a rank that waits for weights may yet fill a bucket.
  const auto lower = [this](const Request& one, const Request& other) {
    const auto stage = [](const Request& request) {
      return std::tuple(request.position.batch, request.position.pass, request.item.add);
    };
    return stage(one) != stage(other) ? stage(one) < stage(other)
                                      : Before(one.position, other.position);
  };
  std::vector<Request> candidates;
  candidates.reserve(wanted.size());
  for (const auto& [item, position] : wanted) candidates.push_back({item, position});
  std::ranges::stable_sort(candidates, lower);
  for (const Request& request : candidates) {
    if (Ripe(request)) return request.item;
  }
  if (ripe_only || candidates.empty()) return std::nullopt;
  return candidates[0].item;
}

bool Agreement::Before(const Position& one, const Position& other) const {
  const auto key = [this](const Position& at) {
    return std::tuple(at.batch, at.pass, at.region, at.call,
                      regions_.at(at.region).orders[at.backward()].place(at.node));
  };
  return key(one) < key(other);
}

bool Agreement::Ripe(const Request& request) const {
  return std::ranges::all_of(ranks_, [&](const Rank& rank) {
    const std::optional<Position>& latest = rank.latest[request.item.add];
    return rank.standing.parked() || rank.standing.batch > request.position.batch ||
           Find(rank.pending, request.item) != rank.pending.end() ||
           (latest && !Before(*latest, request.position));
  });
}

Decision::Run Agreement::Take(const Item& item) {
  Decision::Run run{item, {}};
  run.serials.reserve(ranks_.size());
  for (Rank& rank : ranks_) {
    const auto own = Find(rank.pending, item);
    run.serials.push_back(own == rank.pending.end() ? Decision::kServes
                                                    : rank.pending.extract(own).key());
  }
  return run;
}

void Agreement::BreakImpasse(Decision& decision) const {
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    decision.released[rank] = ranks_[rank].standing.state == State::kOptionalGate;
  }
  if (AnyCanGoOn(decision)) return;
  const auto leaver =
      std::ranges::find(ranks_, State::kExit, [](const Rank& rank) { return rank.standing.state; });
  decision.outlook =
      leaver == ranks_.end() ? Decision::Outlook::kDeadlock : Decision::Outlook::kLeft;
  decision.leaver = static_cast<int>(leaver - ranks_.begin());
}

}  // namespace freestep::collective
