#include "engine/watchdog/verdict.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <csignal>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "engine/watchdog/wait_graph.h"
#include "engine/watchdog/wording.h"

namespace freestep::watchdog {
namespace {

using Wait = WaitGraph::Wait;

std::string Waiting(const Wait& wait) {
  return absl::StrCat(wait.blocks_host ? "waits " : "has its GPU waiting ", Describe(*wait.call),
                      ", for rank ", FormatRanks(wait.meeting->missing), "; ",
                      Whereabouts(*wait.rank));
}

std::string Report(const std::string& headline, const std::map<int, std::string>& ranks,
                   const std::string& advice) {
  return Printable(absl::StrCat("freestep: ", headline, "\n", Lines(ranks), advice, "\n"));
}

using Routes = std::map<int, std::span<const std::string>>;

Routes RoutesBefore(const WaitGraph::Disagreement& calls) {
  Routes routes;
  for (const auto& [rank, call] : calls) {
    if (call->route_size < 0 || call->route_size > std::ssize(rank->route)) continue;
    routes[rank->rank] = std::span(rank->route).first(call->route_size);
  }
  return routes;
}

// What each rank ran at the first place where their routes differ.
std::map<int, std::string> Fork(const Routes& routes) {
  if (routes.empty()) return {};
  const std::span<const std::string> first = routes.begin()->second;
  size_t fork = first.size();
  bool differ = false;
  for (const auto& [rank, route] : routes) {
    fork = std::min<size_t>(fork, std::ranges::mismatch(first, route).in1 - first.begin());
    differ |= !std::ranges::equal(first, route);
  }
  if (!differ) return {};
  const std::string after = fork == 0 ? " first" : " after " + first[fork - 1];
  std::map<int, std::string> lines;
  for (const auto& [rank, route] : routes) {
    lines[rank] = absl::StrCat("ran ", fork < route.size() ? route[fork] : "nothing", after);
  }
  return lines;
}

std::string DivergenceReport(const Snapshot& rank, const std::map<int, std::string>& lines) {
  const char* advice = "freestep trains this exactly. Later divergences are not logged.";
  if (rank.strict) advice = R"(The job ends, since "on_divergence" is "error".)";
  if (rank.observing) {
    advice =
        "Stock ZeRO pairs collectives by their order, so it now hangs, fails, or trains on wrongly "
        R"(paired gradients. Without "mode": "observe", freestep trains this exactly.)";
  }
  return Report(absl::StrCat("ranks ran different modules at step ", rank.step), lines, advice);
}

std::string DeadlockReport(int64_t step, const std::map<int, std::string>& lines,
                           const std::string& advice) {
  return Report(
      step > 0 ? absl::StrCat("deadlock at step ", step) : "deadlock before the first step", lines,
      advice);
}

class Diagnosis {
 public:
  explicit Diagnosis(std::span<const Snapshot> ranks) : ranks_(ranks), graph_(ranks) {
    constexpr size_t kMostAwaited = 16;
    for (const Wait& wait : graph_.stuck()) verdict_.stuck.push_back(wait.rank->rank);
    for (const Wait& wait : graph_.waits()) {
      const std::vector<int>& missing = wait.meeting->missing;
      const auto end = missing.begin() + std::min<ptrdiff_t>(std::ssize(missing), kMostAwaited);
      verdict_.edges.push_back({wait.rank->rank, {missing.begin(), end}, wait.call->age});
    }
  }

  Verdict Run() && {
    const bool fatal_divergence = Divergence();
    if (Saved() || fatal_divergence || Mismatch() || Loss() || Cycle() || Cut() || Stall()) {
      return std::move(verdict_);
    }
    if (std::ranges::all_of(ranks_, &Snapshot::finished)) verdict_.finding = Finding::kFinished;
    return std::move(verdict_);
  }

 private:
  bool Conclude(Finding finding, std::string report) {
    verdict_.finding = finding;
    verdict_.report = std::move(report);
    return true;
  }

  // A rank's own report is from before its end, and its launcher's kills, muddied the picture.
  bool Saved() {
    const Snapshot* best = nullptr;
    for (const Snapshot& rank : ranks_) {
      if (!rank.report.empty() && (best == nullptr || rank.finding < best->finding)) best = &rank;
    }
    return best != nullptr && Conclude(best->finding, Printable(best->report));
  }

  bool Divergence() {
    const WaitGraph::Disagreement calls = graph_.FirstDivergence();
    if (calls.empty()) return false;
    const Snapshot& first = *calls[0].first;
    std::map<int, std::string> lines = Fork(RoutesBefore(calls));
    if (lines.empty()) return false;
    verdict_.divergence = DivergenceReport(first, lines);
    return first.strict && Conclude(Finding::kDivergence, verdict_.divergence);
  }

  bool Deadlock(int64_t step, const std::map<int, std::string>& lines, const std::string& advice) {
    // Under stock ZeRO, that is the likely cause.
    const std::string cause = ranks_[0].observing ? verdict_.divergence : "";
    return Conclude(Finding::kDeadlock, DeadlockReport(step, lines, advice) + cause);
  }

  bool Mismatch() {
    const WaitGraph::Disagreement calls = graph_.FirstMismatch();
    std::map<int, std::string> lines;
    for (const auto& [rank, call] : calls) {
      lines[rank->rank] = absl::StrCat("is ", Describe(*call), "; ", Whereabouts(*rank));
    }
    return !calls.empty() &&
           Deadlock(calls[0].first->step, lines,
                    "These calls are paired, but do not match. All ranks of a group must make the "
                    "same collective calls, in one order and with the same sizes.");
  }

  bool Cycle() {
    if (graph_.stuck().empty()) return false;
    std::map<int, std::string> lines;
    std::set<int64_t> steps;
    const Call* stray = nullptr;
    // Ranks that have only just come to wait belong in the picture too.
    for (const Wait& wait : graph_.waits()) lines[wait.rank->rank] = Waiting(wait);
    for (const Wait& wait : graph_.stuck()) {
      lines[wait.rank->rank] = Waiting(wait);
      steps.insert(wait.rank->step);
      if (stray == nullptr && wait.rank->phase == Phase::kBetween) stray = wait.call;
    }
    std::string advice = "These ranks wait for calls that others among them cannot reach.";
    if (stray != nullptr && !stray->site.empty()) {
      absl::StrAppend(&advice, " Make the call from ", stray->site, " on all ranks, or on none.");
    }
    if (steps.size() > 1) advice += " If ranks have different numbers of batches, even them out.";
    return Deadlock(*steps.rbegin(), lines, advice);
  }

  bool Loss() {
    std::set<const WaitGraph::Meeting*> meetings;
    for (const Wait& wait : graph_.stuck()) meetings.insert(wait.meeting);
    // Also after the fact, when those that waited have been killed.
    for (const Wait& wait : graph_.waits()) {
      if (wait.rank->gone() && !wait.rank->finished()) meetings.insert(wait.meeting);
    }
    std::set<int> awaited;
    for (const auto* meeting : meetings) {
      awaited.insert(meeting->missing.begin(), meeting->missing.end());
    }

    std::vector<const Snapshot*> lost;
    std::map<int, std::string> lines;
    for (const Snapshot& rank : ranks_) {
      if (!rank.gone() || (rank.finished() && !awaited.contains(rank.rank))) continue;
      lost.push_back(&rank);
      lines[rank.rank] = Activity(rank);
    }
    if (lost.empty()) return false;
    // A launcher sends SIGTERM to the survivors. Of the others, one that was not waiting, and
    // then the first to go, is the cause.
    const Snapshot& cause = **std::ranges::min_element(lost, {}, [](const Snapshot* rank) {
      return std::tuple(rank->signal == SIGTERM, rank->wait_channel >= 0, -rank->silence);
    });
    verdict_.blamed = {cause.rank};
    for (const Wait& wait : graph_.stuck()) lines[wait.rank->rank] = Waiting(wait);
    const char* advice = cause.finished()
                             ? "It ended while the others had more steps or collectives to make. "
                               "Give every rank the same number of batches."
                             : "Its own output may say more.";
    return Conclude(Finding::kLost,
                    Report(absl::StrCat("rank ", cause.rank, " ", Fate(cause)), lines, advice));
  }

  bool Cut() {
    std::map<int, std::string> lines;
    std::set<std::string> hosts;
    for (const Snapshot& rank : ranks_) {
      if (!rank.unreachable || rank.gone()) continue;
      lines[rank.rank] = Activity(rank);
      hosts.insert(rank.host);
      verdict_.blamed.push_back(rank.rank);
    }
    return !lines.empty() &&
           Conclude(Finding::kCut,
                    Report("the link to " + absl::StrJoin(hosts, ", ") + " is cut", lines,
                           "Its relay has fallen silent: the network, the host or the relay is "
                           "down. Nothing is killed."));
  }

  bool Stall() {
    std::map<int, std::string> lines;
    std::set<const WaitGraph::Meeting*> meetings;
    std::set<int> waiting;
    double longest = 0;
    for (const Wait& wait : graph_.waits()) {
      if (wait.rank->gone()) continue;
      waiting.insert(wait.rank->rank);
      meetings.insert(wait.meeting);
      lines[wait.rank->rank] = Waiting(wait);
      if (wait.call->age >= wait.rank->stall_seconds) longest = std::max(longest, wait.call->age);
    }
    std::set<int> slow;
    for (const auto* meeting : meetings) {
      for (const int rank : meeting->missing) {
        if (!waiting.contains(rank)) slow.insert(rank);
      }
    }
    // A rank that was stopped inside a call has launched it, and holds the others up all the same.
    for (const Snapshot& rank : ranks_) {
      if (rank.gone() || rank.silence < std::max(rank.stall_seconds, kStoppedSeconds)) continue;
      slow.insert(rank.rank);
      longest = std::max(longest, rank.silence);
    }
    if (longest == 0) return false;
    for (const int rank : slow) lines[rank] = Activity(*graph_.rank(rank));
    verdict_.blamed.assign(slow.begin(), slow.end());
    const std::string who =
        slow.empty() ? "ranks have waited for each other"
                     : "rank " + FormatRanks(verdict_.blamed) + " has held the others up";
    return Conclude(Finding::kStall,
                    Report(absl::StrCat("stall: ", who, " for ", std::floor(longest), " s"), lines,
                           "No deadlock is proved, and nothing is killed."));
  }

  std::span<const Snapshot> ranks_;
  WaitGraph graph_;
  Verdict verdict_;
};

}  // namespace

bool Verdict::Ends(int rank) const {
  // After a loss, a rank that waits for nobody may yet save its work.
  if (finding == Finding::kLost) return std::ranges::binary_search(stuck, rank);
  return finding <= Finding::kDivergence;
}

Verdict Diagnose(std::span<const Snapshot> ranks) { return Diagnosis(ranks).Run(); }

std::string Testimony(const Snapshot& own, Finding finding, const std::string& purpose) {
  if (finding == Finding::kDivergence) return absl::StrJoin(own.route, "\n");
  if (own.wait_channel >= 0) return Activity(own);
  return absl::StrCat("waits at ", purpose, "; ", Whereabouts(own));
}

std::string ReportOn(const Snapshot& own, Finding finding, std::span<const std::string> by_rank) {
  std::map<int, std::string> lines;
  std::map<int, std::vector<std::string>> modules;
  Routes routes;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    lines[rank] = by_rank[rank];
    routes[rank] = modules[rank] = absl::StrSplit(by_rank[rank], '\n', absl::SkipEmpty());
  }
  if (finding == Finding::kDivergence) return DivergenceReport(own, Fork(routes));
  return DeadlockReport(own.step, lines,
                        "Every rank waits, and no call has all its ranks. Make each of these calls "
                        "on all ranks of its group, in one order and with the same sizes.");
}

const char* NameOf(Finding finding) {
  constexpr std::array kNames{"deadlock", "divergence", "lost rank", "cut link",
                              "stall",    "finished",   "running"};
  return kNames.at(std::to_underlying(finding));
}

}  // namespace freestep::watchdog
