#pragma once

#include <condition_variable>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "engine/watchdog/record_file.h"
#include "engine/watchdog/recorder.h"
#include "engine/watchdog/verdict.h"

namespace freestep::watchdog {

// The exit status of a rank that the watchdog ends.
constexpr int kEndedStatus = 70;

// One rank's watchdog. Its thread reads the records of the job's ranks on this host, and needs
// neither the GIL nor CUDA. It prints to standard error, and may end the process. Thread-safe.
class Watchdog {
 public:
  // Makes the record. `before_exit` gets a moment, on a thread of its own, to flush output.
  Watchdog(const Recorder::Identity& identity, std::function<void()> before_exit);
  ~Watchdog();

  // Call it once all ranks have made theirs.
  void Start();

  Recorder& recorder() { return *recorder_; }

  // Recorder::Launch, but it ends the job rather than return if a rank has made a call that this
  // one does not match: the library would corrupt data, or abort without a word.
  Recorder::Ticket Launch(int channel, const Recorder::CallSpec& spec);

  // The report on a lost rank, or nothing. It waits up to `patience` seconds for one, since a rank
  // closes its connections before it is gone.
  std::string ExplainLoss(double patience);

  // The next four are for a transport that knows of ranks on other hosts.

  // What ranks must agree on when they meet: their route if divergence is an error, and else zero.
  uint64_t StrictRoute() { return strict_ ? recorder_->route_digest() : 0; }
  // As Testimony and ReportOn. The second ends the process.
  std::string Testify(Finding finding, const std::string& purpose);
  [[noreturn]] void Conclude(Finding finding, const std::vector<std::string>& by_rank);
  // Ends the process if its training thread then stays blocked, and does not call ExplainLoss.
  void HearOfLoss(Finding finding, const std::string& cause);

  // The rank's last call. The last rank of a job that has ended well removes the records.
  void Close(int status);

 private:
  // Where a peer's record has each of this rank's channels.
  struct Peer {
    int rank = 0;
    std::unique_ptr<RecordFile> file;
    uint32_t changes_seen = 0;  // by the thread
    uint32_t channels_seen = 0;
    std::map<int, int> channels;
  };

  std::vector<Snapshot> Look(const Detail& detail = {}) const;
  Snapshot Own() const;
  void EndIfStranded();
  bool Disagrees(const Recorder::Ticket& ticket);
  void PairChannels();
  void Watch();
  void Round();
  std::string WithPath(const std::string& report) const;
  [[noreturn]] void End(Finding finding, const std::string& report);
  void Stop();

  int rank_;
  bool strict_;
  std::function<void()> before_exit_;
  std::filesystem::path folder_;
  std::unique_ptr<Recorder> recorder_;
  std::vector<Peer> peers_;  // with this rank, in order
  // For the thread alone.
  int rounds_doomed_ = 0;
  int rounds_stranded_ = 0;
  uint64_t calls_seen_ = 0;
  bool damage_told_ = false;
  bool stall_told_ = false;

  std::mutex mutex_;  // for the rest, and the peers' channels
  uint32_t own_channels_seen_ = 0;
  bool divergence_told_ = false;
  bool loss_told_ = false;
  std::optional<Verdict> heard_;
  bool stopping_ = false;
  std::condition_variable stop_;
  std::thread thread_;
};

}  // namespace freestep::watchdog
