// Where records lie: <root>/<job>/rank-<n>.flight.
#pragma once

#include <filesystem>
#include <vector>

#include "engine/watchdog/record_file.h"

namespace freestep::watchdog {

// FREESTEP_RECORDS, or else /tmp/freestep-<uid>. It is made if need be. Throws Error unless it is
// a folder of this user's that nobody else can write to.
std::filesystem::path RecordRoot();

std::filesystem::path RecordPath(const std::filesystem::path& job, int rank);
// Where the service leaves a report that only it can know, for the rank to end with.
std::filesystem::path OrderPath(const std::filesystem::path& job, int rank);

// Empty if the folder is gone.
std::vector<std::filesystem::path> ListRecords(const std::filesystem::path& job);
// The folders that hold records, newest first.
std::vector<std::filesystem::path> ListJobs(const std::filesystem::path& root);

// By rank. Throws Error if a record cannot be read.
std::vector<Snapshot> ReadJob(const std::filesystem::path& job, const Detail& detail);

// Removes a job's records and orders, and the folder if that leaves it empty.
void RemoveJob(const std::filesystem::path& job);
// Removes the jobs that have ended, beyond the newest `kept`. What it cannot read, it leaves.
void PruneJobs(const std::filesystem::path& root, int kept);

}  // namespace freestep::watchdog
