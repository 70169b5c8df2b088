// The record and relay parsers, and all that uses what they accept. For libFuzzer (scripts/fuzz),
// and for the seeded mutations of record_test.cc.
#include "tests/watchdog/fuzz.h"

#include <algorithm>
#include <cstring>

#include "engine/error.h"
#include "engine/watchdog/record_file.h"
#include "engine/watchdog/service/views.h"
#include "engine/watchdog/service/wire.h"

namespace freestep::watchdog {
namespace {

using format::Record;

// A record is mostly empty room, so an input holds only the start of each of its tables.
struct Piece {
  size_t offset;
  size_t bytes;
};
constexpr std::array<Piece, 6> kPieces{
    {{0, offsetof(Record, state) + offsetof(format::State, exception) + 32},
     {offsetof(Record, channels), 256},
     {offsetof(Record, channels) + sizeof(format::Channel), 256},
     {offsetof(Record, events), 256},
     {offsetof(Record, route), 16},
     {offsetof(Record, texts), 256}}};

void Show(const std::vector<Snapshot>& ranks) {
  if (ranks.empty()) return;
  const std::vector<Job> jobs{{"job", "", ranks, Diagnose(ranks), ""}};
  AsText(jobs);
  AsJson(jobs);
  AsMetrics(jobs);
  AsTrace(jobs[0]);
}

Snapshot Parse(std::string_view input) {
  const auto read = [&](size_t offset, void* to, size_t bytes) {
    if (offset + bytes > sizeof(Record)) throw std::logic_error("a read beyond the record");
    std::memset(to, 0, bytes);
    size_t start = 0;
    for (const Piece& piece : kPieces) {
      const std::string_view data = input.substr(std::min(start, input.size()), piece.bytes);
      const size_t from = std::max(offset, piece.offset);
      const size_t end = std::min(offset + bytes, piece.offset + data.size());
      if (from < end) {
        data.copy(static_cast<char*>(to) + from - offset, end - from, from - piece.offset);
      }
      start += piece.bytes;
    }
  };
  return ParseRecord(read, {.events = 16, .route = true}, 0);
}

}  // namespace

std::string FuzzInputOf(const std::string& record) {
  std::string input;
  for (const Piece& piece : kPieces) input += record.substr(piece.offset, piece.bytes);
  return input;
}

bool Fuzz(std::string_view input) {
  std::vector<Snapshot> ranks;
  try {
    ranks = input.starts_with('{') ? DecodeRanks(std::string(input)) : std::vector{Parse(input)};
  } catch (const Error&) {
    return false;
  }
  Fleet fleet("");
  fleet.Hear(ranks, 0);
  fleet.Refresh(0);
  for (const Job& job : fleet.jobs()) Show(job.ranks);
  return true;
}

}  // namespace freestep::watchdog

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  freestep::watchdog::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
