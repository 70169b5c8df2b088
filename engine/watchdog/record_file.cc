#include "engine/watchdog/record_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "engine/error.h"
#include "engine/watchdog/recorder.h"

namespace freestep::watchdog {
namespace {

using format::Record;

template <class Value>
Value Get(ReadBytes read, size_t offset) {
  Value value;
  read(offset, &value, sizeof value);
  return value;
}

template <class Value>
std::vector<Value> GetArray(ReadBytes read, size_t offset, size_t count, size_t capacity) {
  if (count > capacity) throw Error("a table is longer than its room");
  std::vector<Value> values(count);
  if (count > 0) read(offset, values.data(), count * sizeof(Value));
  return values;
}

template <size_t kSize>
std::string StringOf(const std::array<char, kSize>& text) {
  return {text.data(), strnlen(text.data(), kSize)};
}

class Parser {
 public:
  Parser(ReadBytes read, int64_t now_ns) : read_(read), now_ns_(now_ns) {}

  Snapshot Parse(const Detail& detail) {
    const auto header = Get<format::Header>(read_, 0);
    if (header.magic != format::kMagic) throw Error("it is not a flight record");
    if (header.version != format::kVersion) {
      throw Error("it has format version ", header.version, ", and this freestep reads version ",
                  format::kVersion, ". Upgrade freestep to read a newer record");
    }
    Get<char>(read_, sizeof(Record) - 1);

    // What must be of one instant is read first, in as little time as can be.
    format::State state{};
    std::vector<format::Channel> channels;
    bool settled = false;
    for (int attempt = 0; attempt < 20 && !settled; ++attempt) {
      const auto before = Get<uint32_t>(read_, offsetof(Record, state));
      state = Get<format::State>(read_, offsetof(Record, state));
      channels = GetArray<format::Channel>(read_, offsetof(Record, channels), state.channels,
                                           format::kChannels);
      settled = before % 2 == 0 && before == Get<uint32_t>(read_, offsetof(Record, state));
    }
    texts_ = GetArray<char>(read_, offsetof(Record, texts), state.text_bytes, sizeof Record::texts);
    texts_.push_back('\0');
    routes_ = state.routes;

    Snapshot rank = Describe(header, state);
    // A rank that is this busy waits for nobody. Nor does one that stopped in the middle of a
    // change.
    rank.incomplete = state.incomplete != 0 || !settled;
    if (settled) {
      for (const format::Channel& channel : channels) rank.channels.push_back(ChannelOf(channel));
      rank.wait_channel = state.wait_channel;
      rank.wait = CallOf(state.wait);
    }
    if (detail.route || rank.wait_channel >= 0) {
      for (const format::Text unit : GetArray<format::Text>(read_, offsetof(Record, route),
                                                            state.route_size, format::kRoute)) {
        rank.route.push_back(LateText(unit));
      }
    }
    rank.events = Events(state.events, detail.events);
    Validate(rank);
    return rank;
  }

 private:
  Snapshot Describe(const format::Header& header, const format::State& state) const {
    Snapshot rank;
    rank.job = StringOf(header.job);
    rank.host = StringOf(header.host);
    rank.program = StringOf(header.program);
    rank.rank = header.rank;
    rank.world = header.world;
    rank.pid = header.pid;
    rank.observing = header.observing != 0;
    rank.strict = header.strict != 0;
    rank.stall_seconds = static_cast<double>(header.stall_ns) / 1e9;
    rank.silence = Age(header.heartbeat_ns);
    rank.signal = static_cast<int>(header.signal);
    rank.ending = state.ending;
    rank.exit_status = state.exit_status;
    rank.exception = StringOf(state.exception);
    rank.finding = state.finding;
    rank.report = StringOf(state.report);
    rank.step = state.step;
    rank.micro_batch = state.micro_batch;
    rank.phase = state.phase;
    rank.unit = LateText(state.unit);
    rank.waited = static_cast<double>(state.waited_ns) / 1e9;
    return rank;
  }

  double Age(int64_t time_ns) const {
    return (static_cast<double>(now_ns_) - static_cast<double>(time_ns)) / 1e9;
  }

  std::string Text(format::Text offset) const {
    if (offset >= texts_.size()) throw Error("a text is out of range");
    return LateText(offset);
  }

  // For what is read after the texts were, and so may name a newer one.
  std::string LateText(format::Text offset) const {
    if (offset >= texts_.size()) return "";
    return {&texts_[offset], strnlen(&texts_[offset], format::kLongestText)};
  }

  Call CallOf(const format::Call& call) const {
    return {call.number,
            Text(call.what),
            Text(call.site),
            call.bytes,
            call.root,
            call.route,
            call.awaited != 0,
            Age(call.time_ns),
            call.routes == routes_ ? int64_t{call.route_size} : -1};
  }

  Channel ChannelOf(const format::Channel& stored) const {
    Channel channel{Text(stored.name),
                    Text(stored.members),
                    stored.on_device != 0,
                    stored.background != 0,
                    stored.between_two != 0,
                    stored.launched,
                    {}};
    for (uint64_t back = std::min<uint64_t>(stored.launched, format::kCalls); back > 0; --back) {
      channel.calls.push_back(CallOf(stored.calls[(stored.launched - back + 1) % format::kCalls]));
    }
    return channel;
  }

  std::vector<Event> Events(uint64_t written, size_t wanted) const {
    std::vector<Event> events;
    for (auto left = std::min<uint64_t>({written, wanted, format::kEvents}); left > 0;) {
      const size_t first = (written - left) % format::kEvents;
      const size_t count = std::min(left, format::kEvents - first);
      const size_t offset = offsetof(Record, events) + first * sizeof(format::Event);
      for (const auto& event : GetArray<format::Event>(read_, offset, count, format::kEvents)) {
        events.push_back({Age(event.time_ns), event.step, event.kind, event.phase,
                          LateText(event.what), LateText(event.site),
                          int64_t{event.bytes_high} << 32 | event.bytes_low});
      }
      left -= count;
    }
    return events;
  }

  ReadBytes read_;
  int64_t now_ns_;
  std::vector<char> texts_;
  uint32_t routes_ = 0;
};

}  // namespace

Snapshot ParseRecord(ReadBytes read, const Detail& detail, int64_t now_ns) {
  return Parser(read, now_ns).Parse(detail);
}

RecordFile::RecordFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) throw Error("cannot open ", path_.string(), ": ", SystemMessage());
}

RecordFile::~RecordFile() { close(descriptor_); }

void RecordFile::Copy(size_t offset, void* to, size_t bytes) const {
  const ssize_t got = pread(descriptor_, to, bytes, static_cast<off_t>(offset));
  if (got < 0) throw Error("", SystemMessage());
  if (std::cmp_less(got, bytes)) throw Error("it is truncated");
}

Snapshot RecordFile::Read(const Detail& detail) const {
  // First, so that the state of a rank that counts as dead is its last.
  struct flock holder{};
  holder.l_type = F_RDLCK;
  const bool alive = fcntl(descriptor_, F_GETLK, &holder) == 0 && holder.l_type != F_UNLCK;
  try {
    const auto read = [this](size_t offset, void* to, size_t bytes) { Copy(offset, to, bytes); };
    Snapshot rank = ParseRecord(read, detail, WallClockNs());
    rank.alive = alive;
    return rank;
  } catch (const Error& error) {
    throw Error("cannot read ", path_.string(), ": ", error.cause());
  }
}

format::Call RecordFile::Peek(int index, uint64_t number) const {
  format::Call call{};
  Copy(offsetof(Record, channels) + index * sizeof(format::Channel) +
           offsetof(format::Channel, calls) + number % format::kCalls * sizeof call,
       &call, sizeof call);
  return call;
}

uint32_t RecordFile::PeekChanges() const {
  uint32_t changes = 0;
  Copy(offsetof(Record, state), &changes, sizeof changes);
  return changes;
}

uint32_t RecordFile::PeekChannels() const {
  uint32_t channels = 0;
  Copy(offsetof(Record, state) + offsetof(format::State, channels), &channels, sizeof channels);
  return channels;
}

}  // namespace freestep::watchdog
