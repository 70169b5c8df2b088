// How much memory the host has left for this process.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace freestep {

// The RAM that can be taken without swapping, and without reaching the limit of any control group
// that the process is in. `root` holds proc/ and sys/.
int64_t AvailableHostBytes(const std::filesystem::path& root = "/");

// What `ulimit -l` allows, as text.
std::string LockableHostMemory();

}  // namespace freestep
