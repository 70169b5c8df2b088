// What relays send each other.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "engine/watchdog/snapshot.h"

namespace freestep::watchdog {

// Bytes that are not UTF-8, as where a text was cut, become U+FFFD.
std::string Dump(const nlohmann::json& value);

std::string EncodeRanks(const std::vector<Snapshot>& ranks);
// Trusts nothing: the snapshots are valid, or it throws Error.
std::vector<Snapshot> DecodeRanks(const std::string& message);

}  // namespace freestep::watchdog
