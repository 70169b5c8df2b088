#include "engine/watchdog/watchdog.h"

#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <future>
#include <iterator>

#include "engine/error.h"
#include "engine/watchdog/folder.h"
#include "engine/watchdog/wording.h"

namespace freestep::watchdog {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

constexpr auto kRound = 200ms;
constexpr int kKeptJobs = 20;
// A wait for a lost rank usually raises by itself, which a script can catch.
constexpr int kRoundsOfGrace = 5;

void Print(const std::string& text) { std::fputs(text.c_str(), stderr); }

// Polls until `done`, or for `patience`.
void Await(std::chrono::duration<double> patience, const std::function<bool()>& done) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!done() && std::chrono::steady_clock::now() < deadline) std::this_thread::sleep_for(10ms);
}

}  // namespace

Watchdog::Watchdog(const Recorder::Identity& identity, std::function<void()> before_exit)
    : rank_(identity.rank), strict_(identity.strict), before_exit_(std::move(before_exit)) {
  const std::filesystem::path root = RecordRoot();
  folder_ = root / identity.job;
  if (mkdir(folder_.c_str(), S_IRWXU) == 0) PruneJobs(root, kKeptJobs);
  recorder_ = std::make_unique<Recorder>(RecordPath(folder_, rank_), identity);
  peers_.resize(identity.world);
}

Watchdog::~Watchdog() { Stop(); }

void Watchdog::Start() {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    const std::filesystem::path path = RecordPath(folder_, rank);
    peers_[rank].rank = rank;
    if (std::filesystem::exists(path)) peers_[rank].file = std::make_unique<RecordFile>(path);
  }
  std::erase_if(peers_, [](const Peer& peer) { return !peer.file; });
  thread_ = std::thread([this] { Watch(); });
}

void Watchdog::Stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stop_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void Watchdog::Close(int status) {
  Stop();
  recorder_->Exited(status);
  try {
    const auto ended_well = [](const Snapshot& rank) {
      return rank.finished() && rank.exit_status == 0;
    };
    if (std::ranges::all_of(Look(), ended_well)) RemoveJob(folder_);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a damaged record stays
  }
}

std::vector<Snapshot> Watchdog::Look(const Detail& detail) const {
  std::vector<Snapshot> ranks;
  for (const Peer& peer : peers_) {
    ranks.push_back(peer.file->Read(detail));
    ranks.back().alive |= peer.rank == rank_;
  }
  return ranks;
}

Snapshot Watchdog::Own() const {
  Snapshot own = std::ranges::find(peers_, rank_, &Peer::rank)->file->Read({.route = true});
  own.alive = true;
  return own;
}

Recorder::Ticket Watchdog::Launch(int channel, const Recorder::CallSpec& spec) {
  const Recorder::Ticket ticket = recorder_->Launch(channel, spec);
  Verdict verdict;
  try {
    if (channel < 0 || !Disagrees(ticket)) return ticket;
    verdict = Diagnose(Look({.route = true}));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the thread tells of a damaged record
  }
  if (verdict.finding <= Finding::kDivergence) End(verdict.finding, verdict.report);
  if (verdict.divergence.empty()) return ticket;
  const std::lock_guard lock(mutex_);
  divergence_told_ = true;
  // Of all the ranks that notice, the one that makes the file speaks.
  if (mknod((folder_ / "divergence.order").c_str(), S_IFREG | S_IRUSR, 0) == 0) {
    Print(verdict.divergence);
  }
  return ticket;
}

// Each rank writes its call before it reads the others', so of any two, one sees the other's.
bool Watchdog::Disagrees(const Recorder::Ticket& ticket) {
  const std::lock_guard lock(mutex_);
  if (ticket.between_two) return false;
  const bool new_channel = std::cmp_greater_equal(ticket.channel, own_channels_seen_);
  if (new_channel || std::ranges::any_of(peers_, [&](const Peer& peer) {
        return !peer.channels.contains(ticket.channel) &&
               peer.file->PeekChannels() != peer.channels_seen;
      })) {
    PairChannels();
  }
  return std::ranges::any_of(peers_, [&](const Peer& peer) {
    const auto index = peer.channels.find(ticket.channel);
    if (peer.rank == rank_ || index == peer.channels.end()) return false;
    const format::Call other = peer.file->Peek(index->second, ticket.call.number);
    return other.number == ticket.call.number &&
           (other.match != ticket.call.match ||
            (other.route != ticket.call.route && !divergence_told_));
  });
}

void Watchdog::PairChannels() {
  const std::vector<Snapshot> ranks = Look();
  const std::vector<Channel>& own = std::ranges::find(ranks, rank_, &Snapshot::rank)->channels;
  own_channels_seen_ = own.size();
  for (size_t at = 0; at < peers_.size(); ++at) {
    const std::vector<Channel>& theirs = ranks[at].channels;
    peers_[at].channels_seen = theirs.size();
    for (int index = 0; index < std::ssize(own); ++index) {
      const auto same = std::ranges::find_if(theirs, [&](const Channel& channel) {
        return channel.name == own[index].name && channel.members == own[index].members;
      });
      if (same != theirs.end()) {
        peers_[at].channels[index] = static_cast<int>(same - theirs.begin());
      }
    }
  }
}

std::string Watchdog::ExplainLoss(double patience) {
  Verdict verdict;
  Await(std::chrono::duration<double>(patience), [&] {
    verdict = Diagnose(Look());
    return verdict.finding <= Finding::kLost;
  });
  if (verdict.finding <= Finding::kDivergence) End(verdict.finding, verdict.report);
  const std::lock_guard lock(mutex_);
  const std::optional<Verdict> heard = std::exchange(heard_, {});
  if (verdict.finding != Finding::kLost) {
    if (heard) recorder_->SaveReport(heard->finding, heard->report);
    return heard ? WithPath(heard->report) : "";
  }
  recorder_->SaveReport(verdict.finding, verdict.report);
  loss_told_ = true;
  return WithPath(verdict.report);
}

std::string Watchdog::Testify(Finding finding, const std::string& purpose) {
  return Testimony(Own(), finding, purpose);
}

void Watchdog::Conclude(Finding finding, const std::vector<std::string>& by_rank) {
  End(finding, ReportOn(Own(), finding, by_rank));
}

void Watchdog::HearOfLoss(Finding finding, const std::string& cause) {
  Verdict verdict;
  verdict.finding = finding;
  verdict.report = Printable(absl::StrCat("freestep: ", cause, "\n"));
  const std::lock_guard lock(mutex_);
  heard_ = std::move(verdict);
}

// The record does not say when a GPU's collective has ended, so a rank that has made one gets
// longer.
void Watchdog::EndIfStranded() {
  std::unique_lock lock(mutex_);
  const std::optional<Verdict> heard = heard_;
  lock.unlock();
  if (!heard) return;
  const Snapshot own = Own();
  uint64_t calls = 0;
  bool on_gpu = false;
  for (const Channel& channel : own.channels) {
    calls += channel.launched;
    on_gpu |= std::ranges::any_of(channel.calls, &Call::awaited);
  }
  const bool blocked = own.wait_channel >= 0;
  const bool still = std::exchange(calls_seen_, calls) == calls && !own.gone();
  rounds_stranded_ = still && (blocked || on_gpu) ? rounds_stranded_ + 1 : 0;
  if (rounds_stranded_ > (blocked ? 3 : 10) * kRoundsOfGrace) End(heard->finding, heard->report);
}

void Watchdog::Watch() {
  pthread_setname_np(pthread_self(), "freestep-watch");
  // Signals are for the training thread.
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  std::unique_lock lock(mutex_);
  while (!stop_.wait_for(lock, kRound, [this] { return stopping_; })) {
    lock.unlock();
    recorder_->Heartbeat();
    try {
      Round();
    } catch (const Error& error) {
      if (!std::exchange(damage_told_, true)) Print(absl::StrCat(error.what(), "\n"));
    }
    lock.lock();
  }
}

void Watchdog::Round() {
  if (std::ifstream order(OrderPath(folder_, rank_)); order) {
    const auto finding = static_cast<Finding>(std::clamp(order.get() - '0', 0, 2));
    End(finding, {std::istreambuf_iterator(order), {}});
  }
  EndIfStranded();
  // While every rank moves, there is nothing to find.
  bool all_move = true;
  for (Peer& peer : peers_) {
    const uint32_t changes = peer.file->PeekChanges();
    all_move &= std::exchange(peer.changes_seen, changes) != changes;
  }
  if (all_move) {
    stall_told_ = false;
    return;
  }
  const std::vector<Snapshot> ranks = Look();
  const Verdict verdict = Diagnose(ranks);
  rounds_doomed_ = verdict.Ends(rank_) ? rounds_doomed_ + 1 : 0;
  if (rounds_doomed_ > (verdict.finding == Finding::kLost ? kRoundsOfGrace : 0)) {
    End(verdict.finding, verdict.report);
  }
  // A launcher is about to kill this rank, so the cause is said now, by the first that can.
  const auto awake = [](const Snapshot& rank) { return !rank.gone() && rank.silence < 1; };
  const auto speaker = std::ranges::find_if(ranks, awake);
  const bool speaks = speaker != ranks.end() && speaker->rank == rank_;
  const std::lock_guard lock(mutex_);
  if (verdict.finding == Finding::kLost && speaks && !std::exchange(loss_told_, true)) {
    Print(WithPath(verdict.report));
  }
  const bool stalled = verdict.finding == Finding::kStall;
  if (!std::exchange(stall_told_, stalled) && stalled && speaks) Print(verdict.report);
}

std::string Watchdog::WithPath(const std::string& report) const {
  return absl::StrCat(report, "Full record: freestep report ", folder_.string(), "\n");
}

void Watchdog::End(Finding finding, const std::string& report) {
  // Any second thread that gets here sleeps until the exit.
  static std::mutex once;
  once.lock();
  recorder_->SaveReport(finding, report);
  const std::future<void> flushed = std::async(std::launch::async, before_exit_);
  flushed.wait_for(kRound);
  Print(WithPath(report));
  // The first exit makes a launcher kill the rest, who should have had their say by then.
  recorder_->Exited(kEndedStatus);
  try {
    if (finding != Finding::kLost) {
      Await(3 * kRound, [&] { return std::ranges::all_of(Look(), &Snapshot::gone); });
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it ends all the same
  }
  _exit(kEndedStatus);
}

}  // namespace freestep::watchdog
