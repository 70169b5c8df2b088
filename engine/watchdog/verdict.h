// The one diagnosis, for the job itself and for the service.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/watchdog/snapshot.h"

namespace freestep::watchdog {

struct Edge {
  int waiter = 0;
  std::vector<int> awaited;
  double seconds = 0;
};

struct Verdict {
  Finding finding = Finding::kRunning;
  std::string report;       // lines for people; empty if all is well
  std::string divergence;   // the same, if the ranks have run different modules
  std::vector<int> stuck;   // ranks that can never go on
  std::vector<int> blamed;  // ranks that have failed, or hold the others up
  std::vector<Edge> edges;  // to at most 16 ranks each

  // Whether `rank` is to end with the report.
  bool Ends(int rank) const;
};

// `ranks` are valid snapshots of one job, in ascending order.
Verdict Diagnose(std::span<const Snapshot> ranks);

// For a deadlock or divergence that ranks have found without each other's records: what one of them
// tells the others, and the report that all of that makes.
std::string Testimony(const Snapshot& own, Finding finding, const std::string& purpose);
std::string ReportOn(const Snapshot& own, Finding finding, std::span<const std::string> by_rank);

const char* NameOf(Finding finding);

}  // namespace freestep::watchdog
