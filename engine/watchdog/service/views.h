// Jobs as people and other programs see them.
#pragma once

#include <string>
#include <vector>

#include "engine/watchdog/service/fleet.h"

namespace freestep::watchdog {

std::string AsText(const Job& job);
std::string AsText(const std::vector<Job>& jobs);
std::string AsJson(const std::vector<Job>& jobs);
// Prometheus's text format.
std::string AsMetrics(const std::vector<Job>& jobs);
// The trace event format, which Perfetto opens.
std::string AsTrace(const Job& job);

}  // namespace freestep::watchdog
