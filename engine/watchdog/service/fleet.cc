#include "engine/watchdog/service/fleet.h"

#include <algorithm>
#include <fstream>
#include <ranges>
#include <set>

#include "engine/error.h"
#include "engine/watchdog/folder.h"

namespace freestep::watchdog {
namespace {

namespace fs = std::filesystem;

constexpr double kCutSeconds = 3;
constexpr double kNewsSeconds = 60;
constexpr double kForgetSeconds = 3600;
constexpr size_t kEventsRead = 4096;
constexpr size_t kEventsKept = 256;

// Enough to draw what the rank did and when it waited.
void KeepTimeline(Snapshot& rank) {
  std::erase_if(rank.events, [](const Event& event) {
    return event.kind != EventKind::kPhase && event.kind != EventKind::kWait &&
           event.kind != EventKind::kResume;
  });
  const auto extra =
      static_cast<ptrdiff_t>(rank.events.size() - std::min(rank.events.size(), kEventsKept));
  rank.events.erase(rank.events.begin(), rank.events.begin() + extra);
}

}  // namespace

Job LoadJob(const fs::path& folder, size_t events) {
  Job job{folder.filename(), folder, ReadJob(folder, {.events = events}), {}, ""};
  if (job.ranks.empty()) throw Error("there is no flight record in ", folder.string());
  job.verdict = Diagnose(job.ranks);
  return job;
}

void Fleet::Refresh(double now) {
  std::map<std::string, Job, std::greater<>> jobs;
  local_.clear();
  for (const fs::path& folder : ListJobs(root_)) {
    Job& job = jobs[folder.filename()] = {folder.filename(), folder, {}, {}, ""};
    const auto before = std::ranges::find(jobs_, job.name, &Job::name);
    const auto long_dead = [](const Snapshot& rank) {
      return !rank.alive && rank.silence > kNewsSeconds;
    };
    if (before != jobs_.end() && before->error.empty() &&
        std::ranges::all_of(before->ranks, long_dead)) {
      job = std::move(*before);
      continue;
    }
    try {
      job.ranks = ReadJob(folder, {.events = kEventsRead});
      std::ranges::for_each(job.ranks, KeepTimeline);
      local_.insert(local_.end(), job.ranks.begin(), job.ranks.end());
    } catch (const Error& error) {
      job.error = error.what();
    }
  }
  std::erase_if(heard_, [now](const auto& job) {
    return std::ranges::all_of(
        job.second, [now](const auto& rank) { return now - rank.second.at > kForgetSeconds; });
  });
  for (const auto& [name, ranks] : heard_) {
    Job& job = jobs[name];
    job.name = name;
    for (const auto& [number, heard] : ranks) {
      const bool known = std::ranges::contains(job.ranks, number, &Snapshot::rank);
      if (known || (!job.ranks.empty() && job.ranks[0].world != heard.rank.world)) continue;
      job.ranks.push_back(heard.rank);
      job.ranks.back().unreachable |= now - heard.at > kCutSeconds;
    }
  }
  jobs_.clear();
  for (auto& [name, job] : jobs) {
    if (job.ranks.empty() && job.error.empty()) continue;
    std::ranges::sort(job.ranks, {}, &Snapshot::rank);
    if (job.error.empty()) job.verdict = Diagnose(job.ranks);
    jobs_.push_back(std::move(job));
  }
}

void Fleet::Hear(std::vector<Snapshot> ranks, double now) {
  for (Snapshot& rank : ranks) {
    Heard& heard = heard_[rank.job][rank.rank];
    heard = {std::move(rank), now};
  }
}

std::vector<Snapshot> Fleet::News() const {
  std::map<std::string, int> here;
  for (const Snapshot& rank : local_) ++here[rank.job];
  const auto spans_hosts = [&](const Snapshot& rank) { return here[rank.job] < rank.world; };
  return local_ | std::views::filter(spans_hosts) | std::ranges::to<std::vector>();
}

std::vector<Snapshot> Fleet::Answer(const std::vector<Snapshot>& told) const {
  std::map<std::string, std::set<int>> theirs;
  for (const Snapshot& rank : told) theirs[rank.job].insert(rank.rank);
  std::vector<Snapshot> others;
  for (const Job& job : jobs_) {
    if (!theirs.contains(job.name)) continue;
    const auto untold = [&](const Snapshot& rank) { return !theirs[job.name].contains(rank.rank); };
    others.append_range(job.ranks | std::views::filter(untold));
  }
  return others;
}

void Fleet::GiveOrders() const {
  for (const Snapshot& rank : local_) {
    const auto job = std::ranges::find(jobs_, rank.job, &Job::name);
    if (rank.gone() || !heard_.contains(rank.job) || !job->verdict.Ends(rank.rank)) continue;
    const fs::path path = OrderPath(job->folder, rank.rank);
    const fs::path draft = path.string() + ".new";
    std::ofstream(draft) << static_cast<int>(job->verdict.finding) << job->verdict.report;
    std::error_code gone;
    fs::rename(draft, path, gone);
  }
}

}  // namespace freestep::watchdog
