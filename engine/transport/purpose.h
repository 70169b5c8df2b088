#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "engine/error.h"

namespace freestep {

// What ranks meet for. Ranks that meet for different things all get an error.
struct Purpose {
  std::string text;     // completes "rank 0 is at ..."
  uint64_t digest = 0;  // of what must be the same on every rank
};

// An error that all ranks throw together. They are still in step.
class SharedError : public Error {
 public:
  using Error::Error;
};

// Throws Error unless all ranks have the same purpose.
void ComparePurposes(std::span<const Purpose> by_rank);

// The causes of two errors, in the same words for every transport.
std::string ExitedWhileAwaited(int gone, int waiter, const std::string& purpose);
std::string WaitedTooLong(int waiter, double seconds, const std::string& purpose,
                          const std::string& awaited);

}  // namespace freestep
