// One rank at one instant, as its record or a relay tells it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/watchdog/format.h"

namespace freestep::watchdog {

// Times are in seconds before the snapshot, so that hosts need not agree on the clock.
struct Call {
  uint64_t number = 0;
  std::string what;
  std::string site;
  int64_t bytes = -1;
  int root = -1;
  uint64_t route = 0;
  bool awaited = false;
  double age = 0;
  int64_t route_size = -1;  // how much of the rank's route came before it, unless it was another
};

struct Channel {
  std::string name;
  std::string members;
  bool on_device = false;
  bool background = false;
  bool between_two = false;
  uint64_t launched = 0;
  std::vector<Call> calls;  // the latest, oldest first
};

struct Event {
  double age = 0;
  int64_t step = 0;
  EventKind kind = EventKind::kPhase;
  Phase phase = Phase::kBetween;
  std::string what;
  std::string site;
  int64_t bytes = 0;  // of a transfer
};

struct Snapshot {
  std::string job;
  std::string host;
  std::string program;
  int rank = 0;
  int world = 1;
  int pid = 0;
  bool observing = false;
  bool strict = false;
  double stall_seconds = 60;

  bool alive = true;
  bool unreachable = false;  // its relay has fallen silent, so the rest is out of date
  double silence = 0;        // since its last heartbeat
  Ending ending = Ending::kNone;
  int exit_status = 0;
  int signal = 0;
  std::string exception;
  Finding finding = Finding::kRunning;
  std::string report;  // what the rank itself concluded

  int64_t step = 0;
  int micro_batch = 0;
  Phase phase = Phase::kBetween;
  std::string unit;
  double waited = 0;  // in all

  bool incomplete = false;
  std::vector<Channel> channels;
  int wait_channel = -1;  // where its training thread is blocked, in `wait`
  Call wait;

  std::vector<std::string> route;  // the modules that it has run in this step
  std::vector<Event> events;       // oldest first

  bool gone() const { return !alive || ending != Ending::kNone; }
  bool finished() const {
    return ending == Ending::kExited && (exit_status == 0 || exit_status == format::kStatusToCome);
  }
};

// Throws Error unless all numbers and indices are in range.
void Validate(const Snapshot& snapshot);

// Ascending ranks as "0-3,8", and back. Parsing throws Error unless they are below `world`.
std::string FormatRanks(const std::vector<int>& ranks);
std::vector<int> ParseRanks(const std::string& text, int world);

}  // namespace freestep::watchdog
