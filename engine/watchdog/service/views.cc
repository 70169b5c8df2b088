#include "engine/watchdog/service/views.h"

#include <algorithm>
#include <array>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "engine/watchdog/service/wire.h"
#include "engine/watchdog/wording.h"

namespace freestep::watchdog {
namespace {

using nlohmann::json;

// In seconds before the snapshot.
struct Span {
  std::string name;
  double from;
  double to;
};

// From each event of `opening` to the next of it or of `closing`.
std::vector<Span> Spans(const Snapshot& rank, EventKind opening, EventKind closing) {
  std::vector<Span> spans;
  bool open = false;
  for (const Event& event : rank.events) {
    if (event.kind != opening && event.kind != closing) continue;
    if (open) spans.back().to = event.age;
    open = event.kind == opening;
    if (!open) continue;
    const std::string name = opening == EventKind::kPhase ? NameOf(event.phase) : event.what;
    spans.push_back({event.site.empty() ? name : name + ", from " + event.site, event.age,
                     std::min(rank.gone() ? rank.silence : 0, event.age)});
  }
  return spans;
}

json JsonOf(const std::vector<Span>& spans) {
  json list = json::array();
  for (const Span& span : spans) {
    list.push_back({{"name", span.name}, {"from", span.from}, {"to", span.to}});
  }
  return list;
}

std::string State(const Job& job) {
  return job.error.empty() ? NameOf(job.verdict.finding) : "unreadable";
}

std::string Label(const char* name, const std::string& value) {
  const std::string valid = json::parse(Dump(value)).get<std::string>();
  return absl::StrCat(name, "=\"",
                      absl::StrReplaceAll(valid, {{"\\", "\\\\"}, {"\"", "\\\""}, {"\n", "\\n"}}),
                      "\"");
}

}  // namespace

std::string AsText(const Job& job) {
  if (!job.error.empty()) {
    return Printable(absl::StrCat(job.name, "  unreadable\n", job.error, "\n"));
  }
  const Snapshot& first = job.ranks[0];
  std::string text = absl::StrCat(job.name, "  ", first.program, "  ", job.ranks.size(), " of ",
                                  first.world, " ranks  ", State(job), "\n");
  std::map<int, std::string> lines;
  for (const Snapshot& rank : job.ranks) lines[rank.rank] = Activity(rank);
  text += job.verdict.report.empty() ? Lines(lines) + job.verdict.divergence : job.verdict.report;
  return Printable(text);
}

std::string AsText(const std::vector<Job>& jobs) {
  std::string text;
  for (const Job& job : jobs) absl::StrAppend(&text, text.empty() ? "" : "\n", AsText(job));
  return text.empty() ? "No job is running, and none has left a record.\n" : text;
}

std::string AsJson(const std::vector<Job>& jobs) {
  json list = json::array();
  for (const Job& job : jobs) {
    json ranks = json::array();
    double most_waited = 0;
    for (const Snapshot& rank : job.ranks) most_waited = std::max(most_waited, rank.waited);
    for (const Snapshot& rank : job.ranks) {
      ranks.push_back({{"rank", rank.rank},
                       {"host", rank.host},
                       {"pid", rank.pid},
                       {"step", rank.step},
                       {"unit", rank.unit},
                       {"gone", rank.gone()},
                       {"activity", Activity(rank)},
                       {"waited_seconds", rank.waited},
                       {"straggle_seconds", most_waited - rank.waited},
                       {"phases", JsonOf(Spans(rank, EventKind::kPhase, EventKind::kPhase))},
                       {"waits", JsonOf(Spans(rank, EventKind::kWait, EventKind::kResume))}});
    }
    json edges = json::array();
    for (const Edge& edge : job.verdict.edges) {
      edges.push_back(
          {{"waiter", edge.waiter}, {"awaited", edge.awaited}, {"seconds", edge.seconds}});
    }
    list.push_back({{"name", job.name},
                    {"program", job.ranks.empty() ? "" : job.ranks[0].program},
                    {"state", State(job)},
                    {"report", job.error.empty() ? job.verdict.report : job.error},
                    {"divergence", job.verdict.divergence},
                    {"blamed", job.verdict.blamed},
                    {"edges", edges},
                    {"ranks", ranks}});
  }
  return Dump({{"jobs", list}});
}

std::string AsMetrics(const std::vector<Job>& jobs) {
  std::map<std::string, std::string> families;
  const auto add = [&](const char* name, const char* help, const std::string& labels,
                       double value) {
    std::string& text = families[name];
    if (text.empty()) {
      text = absl::StrCat("# HELP ", name, " ", help, "\n# TYPE ", name, " gauge\n");
    }
    absl::StrAppend(&text, name, "{", labels, "} ", Dump(value), "\n");
  };
  for (const Job& job : jobs) {
    // Prometheus has a label "job" of its own.
    const std::string run = Label("run", job.name);
    add("freestep_job_state", "1 for the state that the job is in.",
        run + "," + Label("state", State(job)), 1);
    for (const Snapshot& rank : job.ranks) {
      const std::string labels =
          absl::StrCat(run, ",rank=\"", rank.rank, "\",", Label("host", rank.host));
      add("freestep_rank_up", "1 unless the rank has ended.", labels, rank.gone() ? 0 : 1);
      add("freestep_rank_step", "The step that it is at.", labels, static_cast<double>(rank.step));
      add("freestep_rank_waiting_seconds", "The length of its present wait.", labels,
          rank.wait_channel >= 0 && !rank.gone() ? rank.wait.age : 0);
      add("freestep_rank_waited_seconds", "The sum of its past waits.", labels, rank.waited);
      add("freestep_rank_info", "Its last unit, and its exception.",
          absl::StrCat(labels, ",", Label("unit", rank.unit), ",",
                       Label("exception", rank.exception)),
          1);
    }
  }
  std::string text;
  for (const auto& [name, family] : families) text += family;
  return text;
}

std::string AsTrace(const Job& job) {
  double oldest = 0;
  for (const Snapshot& rank : job.ranks) {
    if (!rank.events.empty()) oldest = std::max(oldest, rank.events[0].age);
  }
  json events = json::array();
  for (const Snapshot& rank : job.ranks) {
    int track = 0;
    const auto name = [&](const char* of, const std::string& text) {
      events.push_back({{"ph", "M"},
                        {"name", of},
                        {"pid", rank.rank},
                        {"tid", track},
                        {"args", {{"name", text}}}});
    };
    const auto draw = [&](const char* title, EventKind opening, EventKind closing) {
      ++track;
      name("thread_name", title);
      for (const Span& span : Spans(rank, opening, closing)) {
        const bool instant = opening == EventKind::kTransfer || opening == EventKind::kLaunch;
        events.push_back({{"ph", "X"},
                          {"name", span.name},
                          {"pid", rank.rank},
                          {"tid", track},
                          {"ts", (oldest - span.from) * 1e6},
                          {"dur", instant ? 0 : (span.from - span.to) * 1e6}});
      }
    };
    name("process_name", absl::StrCat("rank ", rank.rank));
    draw("phase", EventKind::kPhase, EventKind::kPhase);
    draw("unit", EventKind::kUnit, EventKind::kPhase);
    draw("waits", EventKind::kWait, EventKind::kResume);
    draw("collectives", EventKind::kLaunch, EventKind::kLaunch);
    draw("transfers", EventKind::kTransfer, EventKind::kTransfer);
  }
  return Dump({{"traceEvents", events}});
}

}  // namespace freestep::watchdog
