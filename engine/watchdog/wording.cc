#include "engine/watchdog/wording.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace freestep::watchdog {
namespace {

std::string SignalName(int number) {
  const std::map<int, const char*> names{{SIGABRT, "SIGABRT"},
                                         {SIGBUS, "SIGBUS"},
                                         {SIGFPE, "SIGFPE"},
                                         {SIGILL, "SIGILL"},
                                         {SIGSEGV, "SIGSEGV"}};
  return names.contains(number) ? names.at(number) : absl::StrCat("signal ", number);
}

}  // namespace

const char* NameOf(Phase phase) {
  constexpr std::array kNames{"the script", "forward", "backward", "the optimizer step"};
  return kNames.at(std::to_underlying(phase));
}

std::string Whereabouts(const Snapshot& rank) {
  std::string text = rank.step > 0 ? absl::StrCat("at step ", rank.step) : "before the first step";
  if (rank.micro_batch > 0) absl::StrAppend(&text, " (micro-batch ", rank.micro_batch, ")");
  absl::StrAppend(&text, ", in ", NameOf(rank.phase));
  return rank.unit.empty() ? text : absl::StrCat(text, ", last in ", rank.unit);
}

std::string Describe(const Call& call) {
  std::string text = (call.what.starts_with("torch.") ? "in " : "at ") + call.what;
  if (call.bytes >= 0) absl::StrAppend(&text, " of ", call.bytes, " bytes");
  if (call.root >= 0) absl::StrAppend(&text, " with root ", call.root);
  return call.site.empty() ? text : absl::StrCat(text, ", called from ", call.site);
}

std::string Fate(const Snapshot& rank) {
  if (rank.ending == Ending::kRaised) {
    return "raised " + absl::StrReplaceAll(rank.exception, {{"\n", " "}});
  }
  if (rank.exit_status == format::kStatusToCome) return "exited";
  if (rank.ending == Ending::kExited) return absl::StrCat("exited with status ", rank.exit_status);
  if (rank.signal == SIGTERM) return "was ended by SIGTERM, as from a launcher or scheduler";
  if (rank.signal != 0) return "crashed with " + SignalName(rank.signal);
  return "was killed, as by the out-of-memory killer, or called os._exit";
}

std::string Activity(const Snapshot& rank) {
  const std::string waits = rank.wait_channel >= 0 ? Describe(rank.wait) : "";
  std::string doing = waits.empty() ? "is running" : "waits " + waits;
  if (rank.gone()) {
    doing = Fate(rank) + (waits.empty() ? "" : " while it waited " + waits);
  } else if (rank.unreachable) {
    doing = "cannot be reached, and last " + (waits.empty() ? "ran" : "waited " + waits);
  } else if (rank.silence > kStoppedSeconds) {
    doing = "is stopped, as by SIGSTOP or a debugger";
  }
  return doing + "; " + Whereabouts(rank);
}

std::string Lines(const std::map<int, std::string>& by_rank) {
  constexpr size_t kMostLines = 16;
  std::map<std::string_view, std::vector<int>> ranks_of;
  std::vector<std::string_view> order;
  for (const auto& [rank, text] : by_rank) {
    if (ranks_of[text].empty()) order.push_back(text);
    ranks_of[text].push_back(rank);
  }
  std::string lines;
  for (size_t index = 0; index < std::min(order.size(), kMostLines); ++index) {
    const std::string text(order[index]);
    absl::StrAppend(&lines, "  rank ", FormatRanks(ranks_of[text]), "  ", text, "\n");
  }
  if (order.size() > kMostLines) {
    absl::StrAppend(&lines, "  and ", order.size() - kMostLines, " more\n");
  }
  return lines;
}

std::string Printable(std::string_view text) {
  std::string result(text);
  std::ranges::replace_if(
      result, [](char letter) { return letter != '\n' && absl::ascii_iscntrl(letter); }, ' ');
  return result;
}

}  // namespace freestep::watchdog
