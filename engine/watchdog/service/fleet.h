#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "engine/watchdog/verdict.h"

namespace freestep::watchdog {

struct Job {
  std::string name;
  std::filesystem::path folder;  // empty if none of its ranks is on this host
  std::vector<Snapshot> ranks;
  Verdict verdict;
  std::string error;  // why its records cannot be read
};

// Throws Error if there is no readable record in `folder`.
Job LoadJob(const std::filesystem::path& folder, size_t events);

// The jobs of this host, joined with what relays have told of others. Not thread-safe. Times are in
// seconds on any steady clock.
class Fleet {
 public:
  explicit Fleet(std::filesystem::path root) : root_(std::move(root)) {}

  // Reads the records again, and diagnoses each job.
  void Refresh(double now);
  // Newest first.
  const std::vector<Job>& jobs() const { return jobs_; }

  void Hear(std::vector<Snapshot> ranks, double now);
  // This host's ranks of the jobs that span hosts, without jobs that have long ended.
  std::vector<Snapshot> News() const;
  // All other ranks of the jobs that `told` is part of.
  std::vector<Snapshot> Answer(const std::vector<Snapshot>& told) const;

  // A rank's own watchdog sees only this host. This ends the ranks that the whole picture dooms.
  void GiveOrders() const;

 private:
  struct Heard {
    Snapshot rank;
    double at = 0;
  };

  std::filesystem::path root_;
  std::vector<Job> jobs_;
  std::vector<Snapshot> local_;
  std::map<std::string, std::map<int, Heard>> heard_;
};

}  // namespace freestep::watchdog
