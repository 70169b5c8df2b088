#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include "absl/cleanup/cleanup.h"

namespace freestep {

// What a rank has asked of its transport, with its own share of each transfer. It is only ever
// reported, so it reads the real clock. Thread-safe.
struct Meter {
  // Counts the result's lifetime as waiting.
  [[nodiscard]] auto Waiting() {
    using Clock = std::chrono::steady_clock;
    return absl::MakeCleanup([this, start = Clock::now()] {
      waited_ns += std::chrono::nanoseconds(Clock::now() - start).count();
    });
  }

  std::atomic<int64_t> weight_bytes = 0;
  std::atomic<int64_t> gradient_bytes = 0;
  std::atomic<int64_t> waited_ns = 0;
};

}  // namespace freestep
