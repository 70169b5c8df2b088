#include "engine/watchdog/recorder.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "absl/cleanup/cleanup.h"
#include "engine/error.h"
#include "engine/layout/model.h"
#include "engine/watchdog/snapshot.h"

namespace freestep::watchdog {
namespace {

template <size_t kSize>
void Store(std::string_view text, std::array<char, kSize>& into) {
  into[text.copy(into.data(), kSize - 1)] = '\0';
}

// The same in every process of one build.
uint64_t DigestOf(std::string_view text) { return std::hash<std::string_view>()(text); }

}  // namespace

int64_t WallClockNs() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

// Readers take no lock. They read again if `changes` was odd, or has moved.
class Recorder::Change {
 public:
  explicit Change(Recorder& recorder)
      : lock_(recorder.mutex_), changes_(recorder.record_->state.changes) {
    ++changes_;
  }
  ~Change() { ++changes_; }

 private:
  std::lock_guard<std::mutex> lock_;
  std::atomic_ref<uint32_t> changes_;
};

Recorder::Recorder(const std::filesystem::path& path, const Identity& identity) {
  // It gets its name only once it is whole.
  const std::string draft = path.string() + ".new";
  descriptor_ = open(draft.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
  absl::Cleanup undo = [&] {
    close(descriptor_);
    unlink(draft.c_str());
  };
  // A full disk must be an error now, not SIGBUS later. Unlike flock, this lock is not inherited by
  // a data loader's workers.
  struct flock whole{};
  whole.l_type = F_WRLCK;
  void* mapped = MAP_FAILED;
  if (descriptor_ >= 0) errno = posix_fallocate(descriptor_, 0, sizeof *record_);
  if (descriptor_ >= 0 && errno == 0 && fcntl(descriptor_, F_SETLK, &whole) == 0) {
    mapped = mmap(nullptr, sizeof *record_, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  }
  if (mapped == MAP_FAILED) throw Error("cannot write ", path.string(), ": ", SystemMessage());
  record_ = static_cast<format::Record*>(mapped);

  format::Header& header = record_->header;
  header.magic = format::kMagic;
  header.version = format::kVersion;
  header.rank = identity.rank;
  header.world = identity.world;
  header.pid = getpid();
  header.stall_ns = static_cast<int64_t>(std::min(identity.stall_seconds, 1e9) * 1e9);
  header.observing = identity.observing ? 1 : 0;
  header.strict = identity.strict ? 1 : 0;
  Store(identity.job, header.job);
  Store(identity.program, header.program);
  gethostname(header.host.data(), header.host.size() - 1);
  record_->state.wait_channel = -1;
  record_->state.text_bytes = 1;
  Heartbeat();
  std::filesystem::rename(draft, path);
  std::move(undo).Cancel();
}

Recorder::~Recorder() {
  munmap(record_, sizeof *record_);
  close(descriptor_);
}

format::Text Recorder::Intern(std::string_view text) {
  text = text.substr(0, text.find('\0'));
  if (const auto known = texts_.find(text); known != texts_.end()) return known->second;
  uint32_t& used = record_->state.text_bytes;
  const size_t room = std::min(record_->texts.size() - used, format::kLongestText);
  if (text.empty() || text.size() >= room) return 0;
  text.copy(&record_->texts[used], text.size());
  return texts_[std::string(text)] = std::exchange(used, used + text.size() + 1);
}

void Recorder::Log(EventKind kind, format::Text what, format::Text site, int64_t bytes) {
  format::State& state = record_->state;
  record_->events[state.events++ % format::kEvents] = {WallClockNs(),
                                                       state.step,
                                                       what,
                                                       site,
                                                       kind,
                                                       state.phase,
                                                       static_cast<uint16_t>(bytes >> 32),
                                                       static_cast<uint32_t>(bytes)};
}

void Recorder::SetPhase(Phase phase) {
  const Change change(*this);
  record_->state.phase = phase;
  Log(EventKind::kPhase, 0);
}

void Recorder::SetStep(int64_t step, int micro_batch) {
  const Change change(*this);
  record_->state.step = step;
  record_->state.micro_batch = micro_batch;
}

void Recorder::EnterUnit(std::string_view name, bool on_route) {
  const Change change(*this);
  format::State& state = record_->state;
  const format::Text unit = Intern(name);
  if (std::exchange(state.unit, unit) != unit) Log(EventKind::kUnit, unit);
  if (!on_route) return;
  route_digest_ = Mix(route_digest_, DigestOf(name));
  if (state.route_size < format::kRoute) record_->route[state.route_size++] = unit;
}

void Recorder::EndRoute() {
  const Change change(*this);
  record_->state.route_size = 0;
  ++record_->state.routes;
  route_digest_ = 0;
}

uint64_t Recorder::route_digest() {
  const std::lock_guard lock(mutex_);
  return route_digest_;
}

void Recorder::NoteTransfer(std::string_view label, int64_t bytes) {
  const Change change(*this);
  Log(EventKind::kTransfer, Intern(label), 0, bytes);
}

int Recorder::OpenChannel(const ChannelSpec& spec) {
  const Change change(*this);
  const std::string members = FormatRanks(spec.members);
  const std::string key = spec.name + " " + members;
  if (const auto known = channels_.find(key); known != channels_.end()) return known->second;
  format::State& state = record_->state;
  // A script can have any number of tags, which must leave room for its groups.
  const bool room = state.channels < format::kChannels &&
                    (!spec.between_two || channels_between_two_ < format::kChannels / 2);
  if (!room || Intern(spec.name) == 0 || Intern(members) == 0) {
    state.incomplete = 1;
    return -1;
  }
  format::Channel& channel = record_->channels[state.channels];
  channel.name = Intern(spec.name);
  channel.members = Intern(members);
  channel.on_device = spec.on_device ? 1 : 0;
  channel.between_two = spec.between_two ? 1 : 0;
  channels_between_two_ += channel.between_two;
  return channels_[key] = static_cast<int>(state.channels++);
}

void Recorder::MarkIncomplete() {
  const Change change(*this);
  record_->state.incomplete = 1;
}

Recorder::Ticket Recorder::Launch(int index, const CallSpec& spec) {
  const Change change(*this);
  format::Call call{.number = 0,
                    .match = Mix(Mix(DigestOf(spec.what), spec.bytes), spec.root),
                    .route = spec.background ? 0 : route_digest_,
                    .bytes = spec.bytes,
                    .time_ns = WallClockNs(),
                    .what = Intern(spec.what),
                    .site = Intern(spec.site),
                    .root = spec.root,
                    .awaited = 0,
                    .route_size = spec.background ? 0 : record_->state.route_size,
                    .routes = record_->state.routes};
  Log(EventKind::kLaunch, call.what, call.site);
  if (index < 0) return {};
  format::Channel& channel = record_->channels[index];
  if (spec.background) channel.background = 1;
  call.number = ++channel.launched;
  channel.calls[call.number % format::kCalls] = call;
  return {index, channel.between_two != 0, call};
}

void Recorder::AwaitOnDevice(const Ticket& ticket) {
  if (ticket.channel < 0) return;
  const Change change(*this);
  format::Call& call = record_->channels[ticket.channel].calls[ticket.call.number % format::kCalls];
  if (call.number == ticket.call.number) call.awaited = 1;
}

void Recorder::Block(const Ticket& ticket, std::string_view what) {
  if (ticket.channel < 0) return;
  const Change change(*this);
  format::State& state = record_->state;
  state.wait_channel = ticket.channel;
  state.wait = ticket.call;
  state.wait.time_ns = WallClockNs();
  if (!what.empty()) state.wait.what = Intern(what);
  Log(EventKind::kWait, state.wait.what, state.wait.site);
}

void Recorder::Resume() {
  const Change change(*this);
  format::State& state = record_->state;
  if (std::exchange(state.wait_channel, -1) < 0) return;
  state.waited_ns += WallClockNs() - state.wait.time_ns;
  Log(EventKind::kResume, 0);
}

void Recorder::Raised(std::string_view exception) {
  const Change change(*this);
  record_->state.ending = Ending::kRaised;
  Store(exception, record_->state.exception);
}

void Recorder::Exited(int status) {
  const Change change(*this);
  if (record_->state.ending == Ending::kNone) record_->state.ending = Ending::kExited;
  record_->state.exit_status = status;
}

void Recorder::SaveReport(Finding finding, std::string_view report) {
  const Change change(*this);
  if (record_->state.report[0] != '\0') return;
  record_->state.finding = finding;
  Store(report, record_->state.report);
}

void Recorder::Heartbeat() { std::atomic_ref(record_->header.heartbeat_ns) = WallClockNs(); }

void Recorder::NoteSignal(int number) { std::atomic_ref(record_->header.signal) = number; }

}  // namespace freestep::watchdog
