#include "engine/transport/collective/voter.h"

#include <utility>

namespace freestep::collective {

void Voter::Track::BeginSweep() {
  ++sweep;
  previous = kNone;
}

void Voter::Track::Touch(int index) {
  if (!std::exchange(may_be_new, false) || used_in.at(index) != sweep) return;
  ++calls[std::to_underlying(pass)];
  BeginSweep();
}

void Voter::AddRegion(int region, int items, bool sums) {
  tracks_[region] = {.items = items,
                     .sums = sums,
                     .pass = sums ? Pass::kBackward : Pass::kInference,
                     .used_in = std::vector<int64_t>(size_t{2} * items, kNone),
                     .needed_again_in = std::vector<int64_t>(items, kNone)};
}

void Voter::DropRegion(int region) {
  tracks_.erase(region);
  std::erase_if(told_, [region](const Edge& edge) { return edge.region == region; });
  next_.dropped.push_back(region);
}

void Voter::BeginPass(int region, Pass pass) {
  Track& track = tracks_.at(region);
  track.may_be_new = true;
  if (const Pass ended = std::exchange(track.pass, pass); ended != pass) {
    if (track.previous != kNone) ++track.calls[static_cast<int>(ended)];
    track.BeginSweep();
  }
  track.previous = kNone;
}

void Voter::Use(int region, int index) {
  Track& track = tracks_.at(region);
  track.Touch(index);
  const int node = track.NodeOf(index);
  if (std::exchange(track.used_in[node], track.sweep) == track.sweep) return;
  const Edge edge{region, track.pass == Pass::kBackward, std::exchange(track.previous, node), node};
  if (edge.from != kNone && told_.insert(edge).second) next_.edges.push_back(edge);
}

void Voter::EndBackward() {
  const int32_t next = batch_ + 1;
  Restart();
  batch_ = next;
  for (auto& [region, track] : tracks_) {
    if (!track.sums) track.pass = Pass::kInference;
  }
}

int64_t Voter::Need(const Item& item) {
  Track& track = tracks_.at(item.region);
  track.Touch(item.index);
  if (track.used_in.at(item.index) == track.sweep) track.needed_again_in[item.index] = track.sweep;
  const auto pass = static_cast<int32_t>(track.pass);
  next_.requests.push_back(
      {item, {batch_, pass, item.region, track.calls[pass], track.NodeOf(item.index)}});
  if (item.add) Use(item.region, item.index);
  return requests_++;
}

void Voter::Restart() {
  batch_ = 0;
  for (auto& [region, track] : tracks_) {
    track.calls = {};
    track.BeginSweep();
  }
}

Vote Voter::Cast(const Vote::Standing& standing) {
  next_.standing = standing;
  next_.standing.batch = batch_;
  return std::exchange(next_, {});
}

}  // namespace freestep::collective
