#include "tests/engine/protocol.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <random>
#include <ranges>

#include "engine/error.h"
#include "engine/transport/collective/agreement.h"
#include "engine/transport/collective/voter.h"

namespace freestep {
namespace {

using collective::Decision;
using collective::Item;
using collective::Vote;

constexpr int kShards = 0;
constexpr int kSums = 1;

// Votes when CollectiveTransport would.
class Actor {
 public:
  Actor(const Plot& plot, const std::vector<Line>& lines, int rank, int world)
      : lines_(lines), rank_(rank), world_(world) {
    voter_.AddRegion(kShards, plot.layers, false);
    voter_.AddRegion(kSums, plot.layers, true);
  }

  bool finished() const { return next_ == lines_.size(); }
  int steps() const { return steps_; }

  // Runs until it needs the round's decision.
  Vote Cast() {
    while (!finished() && Perform(lines_[next_])) ++next_;
    if (!vote_) throw Error("rank ", rank_, " has finished before the others");
    return *vote_;
  }

  void Hear(const Decision& decision) {
    for (const Decision::Run& run : decision.runs) {
      if (run.serials[rank_] == Decision::kServes) continue;
      const auto request = open_.extract(run.serials[rank_]);
      if (request.empty() || request.mapped() != run.item) {
        throw Error("rank ", rank_, " gets a transfer that it does not wait for");
      }
    }
    vote_.reset();
    if (decision.all_met) voter_.Restart();
    if (!decision.released[rank_]) return;
    if (!open_.empty()) throw Error("rank ", rank_, " leaves a fence with transfers to come");
    ++next_;
  }

 private:
  // False if the line has to wait.
  bool Perform(const Line& line) {
    switch (line.kind) {
      case Line::Kind::kFetch:
      case Line::Kind::kAdd: {
        const bool add = line.kind == Line::Kind::kAdd;
        const Item item{add ? kSums : kShards, line.value, add};
        open_[voter_.Need(item)] = item;
        break;
      }
      case Line::Kind::kWait:
        if (!open_.contains(line.value)) break;
        if (!vote_) vote_ = voter_.Waiting(line.value);
        return false;
      case Line::Kind::kFlush:
        if (!voter_.has_requests()) break;
        if (vote_) return false;
        vote_ = voter_.Running();
        break;
      case Line::Kind::kFence:
        if (!vote_) vote_ = voter_.Parked(collective::State::kFence, {.members = world_});
        return false;
      case Line::Kind::kBeginPass:
        voter_.BeginPass(kShards, static_cast<Pass>(line.value));
        break;
      case Line::Kind::kUse:
        voter_.Use(kShards, line.value);
        break;
      case Line::Kind::kEndBackward:
        voter_.EndBackward();
        break;
      case Line::Kind::kStepped:
        ++steps_;
    }
    return true;
  }

  const std::vector<Line>& lines_;
  int rank_;
  int world_;
  size_t next_ = 0;
  int steps_ = 0;
  collective::Voter voter_;
  std::optional<Vote> vote_;
  std::map<int64_t, Item> open_;  // by serial
};

}  // namespace

std::vector<Traffic> RunProtocol(const Plot& plot, const std::vector<std::vector<Line>>& scripts) {
  const auto world = static_cast<int>(scripts.size());
  collective::Agreement agreement(world);
  for (const int region : {kShards, kSums}) agreement.AddRegion(region, plot.layers);
  std::vector<Actor> actors;
  actors.reserve(world);
  size_t lines = 0;
  for (int rank = 0; rank < world; ++rank) {
    actors.emplace_back(plot, scripts[rank], rank, world);
    lines += scripts[rank].size();
  }
  std::vector<Traffic> steps;
  for (size_t round = 0; !std::ranges::all_of(actors, &Actor::finished); ++round) {
    if (round > 2 * lines) throw Error("the ranks vote for ever");
    std::vector<Vote> votes(actors.size());
    std::ranges::transform(actors, votes.begin(), &Actor::Cast);
    const Decision decision = agreement.Decide(votes);
    if (decision.outlook != Decision::Outlook::kOpen) throw Error("the ranks are deadlocked");
    for (Actor& actor : actors) actor.Hear(decision);
    steps.resize(actors[0].steps() + 1);
    Traffic& traffic = steps.back();
    ++traffic.rounds;
    for (const Vote& vote : votes) traffic.vote_bytes += std::ssize(vote.Encode());
    for (const Decision::Run& run : decision.runs) {
      ++(run.item.add ? traffic.reductions : traffic.gathers);
    }
  }
  steps.pop_back();
  return steps;
}

Traffic MultimodalJob::Run(int steps) const {
  constexpr int kLanguage = 28;
  constexpr int kWarmUp = 2;
  std::vector<int> text(kLanguage);
  std::ranges::iota(text, 0);
  std::vector<int> picture(kPlot.layers);
  std::ranges::iota(picture, 0);
  std::ranges::rotate(picture, picture.begin() + kLanguage);

  std::mt19937 random(world);
  const auto chance = [&](double share) { return static_cast<double>(random()) < share * 0x1p32; };
  std::vector<std::vector<Line>> scripts;
  for (int rank = 0; rank < world; ++rank) {
    std::vector<Step> all(kWarmUp, Step{{text}, {picture}});
    for (int step = 0; step < steps; ++step) {
      all.emplace_back(uneven && chance(0.5) ? 1 : kMicroBatches);
      for (MicroBatch& batch : all.back()) batch.route = chance(pictures) ? picture : text;
    }
    scripts.push_back(WriteScript(kPlot, all));
  }
  const std::vector<Traffic> each = RunProtocol(kPlot, scripts);
  return std::ranges::fold_left(
      each | std::views::drop(kWarmUp), Traffic{}, [](Traffic sum, Traffic step) {
        return Traffic{sum.rounds + step.rounds, sum.vote_bytes + step.vote_bytes,
                       sum.gathers + step.gathers, sum.reductions + step.reductions};
      });
}

}  // namespace freestep
