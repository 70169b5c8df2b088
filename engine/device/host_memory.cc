#include "engine/device/host_memory.h"

#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <vector>

#include "absl/strings/str_split.h"
#include "engine/error.h"

namespace freestep {
namespace {

namespace fs = std::filesystem;

// The number after `key`, or the first word if there is no key. Nothing if that is "max".
std::optional<int64_t> Read(const fs::path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

// The two versions of control groups differ only in names.
struct Hierarchy {
  const char* controller;
  const char* limit;
  const char* usage;
  const char* statistic_prefix;
};
constexpr Hierarchy kVersion1{"memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"};
constexpr Hierarchy kVersion2{"", "memory.max", "memory.current", ""};

int64_t RoomIn(const fs::path& group, const Hierarchy& names) {
  const std::optional<int64_t> limit = Read(group / names.limit);
  if (!limit) return std::numeric_limits<int64_t>::max();
  // Cached files, such as the checkpoint that was just read, count as used but give way.
  int64_t used = Read(group / names.usage).value_or(0);
  for (const char* cache : {"active_file", "inactive_file"}) {
    used -= Read(group / "memory.stat", absl::StrCat(names.statistic_prefix, cache)).value_or(0);
  }
  return std::max<int64_t>(*limit - std::max<int64_t>(used, 0), 0);
}

}  // namespace

int64_t AvailableHostBytes(const fs::path& root) {
  const std::optional<int64_t> kibibytes = Read(root / "proc/meminfo", "MemAvailable:");
  if (!kibibytes) throw Error("cannot read MemAvailable from /proc/meminfo");
  int64_t available = *kibibytes * 1024;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    for (const Hierarchy& names : {kVersion1, kVersion2}) {
      if (fields.at(1) != names.controller) continue;
      fs::path group = root / "sys/fs/cgroup" / names.controller;
      // The first part is "/", and the mount point is the group itself in a container.
      for (const fs::path& part : fs::path(fields.at(2))) {
        group /= part.relative_path();
        available = std::min(available, RoomIn(group, names));
      }
    }
  }
  return available;
}

void CheckRoomToPin(int64_t bytes, const std::string& user) {
  if (const int64_t available = AvailableHostBytes(); bytes > available) {
    throw Error("", user, " needs ", MiB(bytes), " of pinned host memory, but only ",
                MiB(available), " are available");
  }
}

std::string LockableHostMemory() {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return limit.rlim_cur == RLIM_INFINITY ? "unlimited"
                                         : absl::StrCat(limit.rlim_cur / 1024, " KiB");
}

}  // namespace freestep
