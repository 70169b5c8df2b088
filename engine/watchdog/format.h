// Version 1 of the flight record, as it lies in its file, little-endian. Records are kept, so this
// layout never changes: a new one gets a new version, and the reader goes on reading this one.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace freestep::watchdog {

enum class Phase : uint8_t { kBetween, kForward, kBackward, kStep };
enum class Ending : uint8_t { kNone, kExited, kRaised };
enum class EventKind : uint8_t { kPhase, kUnit, kTransfer, kLaunch, kWait, kResume };

// In order of precedence.
enum class Finding : uint8_t {
  kDeadlock,
  kDivergence,  // under "on_divergence": "error"
  kLost,        // a rank has failed, or is gone and waited for
  kCut,         // a host cannot be reached
  kStall,
  kFinished,
  kRunning,
};

namespace format {

constexpr std::array<char, 8> kMagic{'F', 'R', 'E', 'E', 'S', 'T', 'E', 'P'};
constexpr uint32_t kVersion = 1;
constexpr int kMostRanks = 1 << 16;
constexpr size_t kChannels = 64;
constexpr size_t kCalls = 64;
constexpr size_t kEvents = 8192;
constexpr size_t kRoute = 16'384;
constexpr size_t kLongestText = 1000;
// As an exit status: the script has ended without an exception, and its process is shutting down.
constexpr int32_t kStatusToCome = INT32_MIN;

// The offset of a string in Record::texts. Zero is the empty string.
using Text = uint32_t;

struct Header {
  std::array<char, 8> magic;
  uint32_t version;
  int32_t rank;
  int32_t world;
  int32_t pid;
  int64_t stall_ns;
  uint32_t observing;
  uint32_t strict;
  std::array<char, 64> job;
  std::array<char, 64> host;
  std::array<char, 128> program;
  // These two change outside the protocol of State::changes. All times are since 1970.
  int64_t heartbeat_ns;
  int64_t signal;
};

struct Call {
  uint64_t number;  // on its channel, from 1
  uint64_t match;   // a digest of `what`, `bytes` and `root`
  uint64_t route;   // a digest of the modules that the rank has run in this step
  int64_t bytes;    // or -1, where ranks may differ
  int64_t time_ns;
  Text what;
  Text site;
  int32_t root;      // or -1
  uint32_t awaited;  // by the GPU's compute stream
  uint32_t route_size;
  uint32_t routes;
};

// A sequence of calls that all its members make: a process group, the fences, or one direction
// between two ranks.
struct Channel {
  Text name;
  Text members;  // such as "0-3,8"
  uint16_t on_device;
  uint16_t background;  // some other thread than the training thread uses it
  uint32_t between_two;
  uint64_t launched;
  std::array<Call, kCalls> calls;  // by number, in a ring
};

struct State {
  uint32_t changes;  // odd while anything from here on is being written
  Phase phase;
  Ending ending;
  Finding finding;     // of `report`, unless that is empty
  uint8_t incomplete;  // some of its calls could not be recorded
  int64_t step;
  int32_t micro_batch;
  int32_t exit_status;
  Text unit;
  int32_t wait_channel;  // or -1 unless the training thread is blocked
  Call wait;
  int64_t waited_ns;  // in all
  uint64_t events;
  uint32_t channels;
  uint32_t text_bytes;
  uint32_t route_size;
  uint32_t routes;  // how many have ended
  std::array<char, 1024> exception;
  std::array<char, 8192> report;
};

struct Event {
  int64_t time_ns;
  int64_t step;
  Text what;
  Text site;
  EventKind kind;
  Phase phase;
  // The size of a transfer, or zero if that is not known.
  uint16_t bytes_high;
  uint32_t bytes_low;
};

struct Record {
  Header header;
  State state;
  std::array<Channel, kChannels> channels;
  std::array<Event, kEvents> events;  // a ring
  std::array<Text, kRoute> route;
  std::array<char, size_t{256} << 10> texts;
};

static_assert(sizeof(Record) == 863'160);

}  // namespace format
}  // namespace freestep::watchdog
