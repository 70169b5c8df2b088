// The host's memory: its pages, and how much is left for this process.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace freestep {

inline constexpr int64_t kHugePage = int64_t{2} << 20;

// The RAM that can be taken without swapping, and without reaching the limit of any control group
// that the process is in. `root` holds proc/ and sys/.
int64_t AvailableHostBytes(const std::filesystem::path& root = "/");

// Throws Error unless `bytes` are available. Pinned pages cannot be swapped out, so a shortage
// would bring the OOM killer rather than an error.
void CheckRoomToPin(int64_t bytes, const std::string& user);

// What `ulimit -l` allows, as text.
std::string LockableHostMemory();

}  // namespace freestep
