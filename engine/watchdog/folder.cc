#include "engine/watchdog/folder.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <utility>

#include "engine/error.h"

namespace freestep::watchdog {

namespace fs = std::filesystem;

namespace {

std::vector<fs::path> List(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code gone;
  for (fs::directory_iterator entry(folder, gone), end; entry != end; entry.increment(gone)) {
    paths.push_back(entry->path());
  }
  return paths;
}

}  // namespace

fs::path RecordRoot() {
  const char* chosen = std::getenv("FREESTEP_RECORDS");  // NOLINT(concurrency-mt-unsafe)
  const bool by_default = chosen == nullptr || *chosen == '\0';
  const fs::path root = by_default ? absl::StrCat("/tmp/freestep-", geteuid()) : chosen;
  // Anyone could have put a link at the default path.
  struct stat folder{};
  if ((mkdir(root.c_str(), S_IRWXU) != 0 && errno != EEXIST) ||
      (by_default ? lstat : stat)(root.c_str(), &folder) != 0) {
    throw Error("cannot make ", root.string(), ": ", SystemMessage());
  }
  if (!S_ISDIR(folder.st_mode) || folder.st_uid != geteuid() ||
      (folder.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    throw Error("", root.string(),
                " must be a folder of this user's that nobody else can write to. Set "
                "FREESTEP_RECORDS to one.");
  }
  return fs::absolute(root);
}

fs::path RecordPath(const fs::path& job, int rank) {
  return job / absl::StrCat("rank-", rank, ".flight");
}

fs::path OrderPath(const fs::path& job, int rank) {
  return job / absl::StrCat("rank-", rank, ".order");
}

std::vector<fs::path> ListRecords(const fs::path& job) {
  std::vector<fs::path> paths = List(job);
  std::erase_if(paths, [](const fs::path& path) { return path.extension() != ".flight"; });
  return paths;
}

std::vector<fs::path> ListJobs(const fs::path& root) {
  std::vector<fs::path> jobs = List(root);
  std::erase_if(jobs, [](const fs::path& job) { return ListRecords(job).empty(); });
  // A job's name starts with its time.
  std::ranges::sort(jobs, std::greater());
  return jobs;
}

std::vector<Snapshot> ReadJob(const fs::path& job, const Detail& detail) {
  std::vector<Snapshot> ranks;
  for (const fs::path& path : ListRecords(job)) {
    ranks.push_back(RecordFile(path).Read(detail));
    if (ranks.back().job != ranks[0].job || ranks.back().world != ranks[0].world) {
      throw Error("", job.string(), " holds the records of different jobs");
    }
  }
  std::ranges::sort(ranks, {}, &Snapshot::rank);
  return ranks;
}

void RemoveJob(const fs::path& job) {
  std::error_code ignored;
  for (const fs::path& path : List(job)) {
    if (path.extension() == ".flight" || path.extension() == ".order") fs::remove(path, ignored);
  }
  fs::remove(job, ignored);
}

void PruneJobs(const fs::path& root, int kept) {
  for (const fs::path& job : ListJobs(root)) {
    try {
      const std::vector<Snapshot> ranks = ReadJob(job, {});
      // A folder that was renamed is one that the user wants to keep.
      if (ranks.empty() || ranks[0].job != job.filename()) continue;
      if (std::ranges::none_of(ranks, &Snapshot::alive) && --kept < 0) RemoveJob(job);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }
}

}  // namespace freestep::watchdog
