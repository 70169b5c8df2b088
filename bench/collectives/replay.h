// The transfers of real models and jobs. Errors name the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "bench/collectives/options.h"

namespace freestep::bench {

struct Replayed {
  std::vector<int64_t> numels;    // of its parameters
  std::vector<bool> needed = {};  // by recorded rank; or empty, for all
};

// A unit for each numbered layer, and for each other module. It reads only the files' headers.
std::vector<Replayed> ReadModel(const std::filesystem::path& path);

// All that any rank transferred in the last whole step, as ranks with fake inputs would.
std::vector<Replayed> ReadRecord(const std::filesystem::path& path, Operation operation,
                                 DType dtype);

}  // namespace freestep::bench
