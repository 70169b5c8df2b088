#include "engine/watchdog/snapshot.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "engine/error.h"

namespace freestep::watchdog {
namespace {

// Calls visit(first, last) for each range.
template <class Visit>
void ForEachRange(const std::string& text, int world, Visit visit) {
  int next = 0;
  for (const absl::string_view range : absl::StrSplit(text, ',')) {
    const std::pair<absl::string_view, absl::string_view> ends = absl::StrSplit(range, '-');
    int first = 0;
    int last = 0;
    if (!absl::SimpleAtoi(ends.first, &first) ||
        !absl::SimpleAtoi(ends.second.empty() ? ends.first : ends.second, &last) || first < next ||
        last < first || last >= world) {
      throw Error("a group's ranks are out of range");
    }
    visit(first, last);
    next = last + 1;
  }
}

}  // namespace

void Validate(const Snapshot& rank) {
  const auto require = [](bool holds, const char* what) {
    if (!holds) throw Error("", what, " is out of range");
  };
  const auto in_a_name = [](char letter) { return absl::ascii_isalnum(letter) || letter == '-'; };
  require(!rank.job.empty() && std::ranges::all_of(rank.job, in_a_name), "the job's name");
  require(0 <= rank.rank && rank.rank < rank.world && rank.world <= format::kMostRanks, "the rank");
  require(rank.phase <= Phase::kStep && rank.ending <= Ending::kRaised, "the phase");
  require(rank.finding <= Finding::kRunning, "the finding");
  require(-1 <= rank.wait_channel && rank.wait_channel < std::ssize(rank.channels), "the wait");
  for (const Channel& channel : rank.channels) {
    ForEachRange(channel.members, rank.world, [](int /*first*/, int /*last*/) {});
  }
  for (const Event& event : rank.events) {
    require(event.kind <= EventKind::kResume && event.phase <= Phase::kStep, "an event");
  }
}

std::string FormatRanks(const std::vector<int>& ranks) {
  std::string text;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    absl::StrAppend(&text, text.empty() ? "" : ",", ranks[first]);
    if (last > first) absl::StrAppend(&text, "-", ranks[last]);
  }
  return text;
}

std::vector<int> ParseRanks(const std::string& text, int world) {
  std::vector<int> ranks;
  ForEachRange(text, world, [&](int first, int last) {
    for (int rank = first; rank <= last; ++rank) ranks.push_back(rank);
  });
  return ranks;
}

}  // namespace freestep::watchdog
