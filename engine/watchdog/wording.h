// The lines of a report.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "engine/watchdog/snapshot.h"

namespace freestep::watchdog {

// A live rank without a heartbeat for this long counts as stopped.
constexpr double kStoppedSeconds = 2;

const char* NameOf(Phase phase);

// "at step 3 (micro-batch 1), in forward, last in model.layers.2"
std::string Whereabouts(const Snapshot& rank);
// "in torch.distributed.all_reduce of 8 bytes, called from train.py:88", or "at the optimizer step"
std::string Describe(const Call& call);
// "raised IndexError: empty prompt", for a rank that is gone.
std::string Fate(const Snapshot& rank);
// What a rank is doing, in one line.
std::string Activity(const Snapshot& rank);

// One line for each different text, with the ranks that have it, and at most 16.
std::string Lines(const std::map<int, std::string>& by_rank);

// Without control characters but the newline, which a terminal would obey.
std::string Printable(std::string_view text);

}  // namespace freestep::watchdog
