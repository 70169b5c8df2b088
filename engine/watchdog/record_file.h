#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "engine/watchdog/snapshot.h"

namespace freestep::watchdog {

// What a snapshot includes beside the state.
struct Detail {
  size_t events = 0;   // the latest so many
  bool route = false;  // it comes in any case if the rank is blocked
};

// Copies `bytes` from `offset` of a record, or throws Error.
using ReadBytes = absl::FunctionRef<void(size_t offset, void* to, size_t bytes)>;

// Trusts nothing: whatever `read` gives, the result is valid or it throws Error.
Snapshot ParseRecord(ReadBytes read, const Detail& detail, int64_t now_ns);

// Reads a record, which its rank may be writing. Thread-safe. Errors name the file.
class RecordFile {
 public:
  explicit RecordFile(std::filesystem::path path);
  RecordFile(const RecordFile&) = delete;
  RecordFile& operator=(const RecordFile&) = delete;
  ~RecordFile();

  // The process that writes the record sees itself as not alive.
  Snapshot Read(const Detail& detail) const;

  // The slot of call `number` on the channel at `index`. It may be torn, or hold another call.
  format::Call Peek(int index, uint64_t number) const;
  // How many channels there are, which is cheaper to ask than to Read them.
  uint32_t PeekChannels() const;
  // A number that moves with everything that the rank records.
  uint32_t PeekChanges() const;

 private:
  void Copy(size_t offset, void* to, size_t bytes) const;

  std::filesystem::path path_;
  int descriptor_;
};

}  // namespace freestep::watchdog
