#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "engine/watchdog/format.h"

namespace freestep::watchdog {

int64_t WallClockNs();

// Writes one rank's flight record, in a mapped file that outlives a crash. Thread-safe. While it
// lives, the process holds a lock on the file: so it must not close another descriptor of it.
class Recorder {
 public:
  struct Identity {
    std::string job;
    std::string program;
    int rank = 0;
    int world = 1;
    bool observing = false;
    bool strict = false;
    double stall_seconds = 60;
  };

  struct ChannelSpec {
    std::string name;
    std::vector<int> members;  // ascending
    bool on_device = false;    // a call can complete only once the GPU's earlier work has
    bool between_two = false;
  };

  struct CallSpec {
    std::string_view what;
    std::string_view site;
    int64_t bytes = -1;
    int root = -1;
    bool background = false;
  };

  // A call that has been launched.
  struct Ticket {
    int channel = -1;
    bool between_two = false;
    format::Call call{};
  };

  Recorder(const std::filesystem::path& path, const Identity& identity);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder();

  void SetPhase(Phase phase);
  void SetStep(int64_t step, int micro_batch);
  // With `on_route`, it is one of the modules that ranks are compared by, until EndRoute.
  void EnterUnit(std::string_view name, bool on_route);
  void EndRoute();
  uint64_t route_digest();
  void NoteTransfer(std::string_view label, int64_t bytes);

  // Its index, or -1 if the record is full. Launch ignores -1, and so do the calls with its ticket.
  int OpenChannel(const ChannelSpec& spec);
  // For a call that no channel describes.
  void MarkIncomplete();
  Ticket Launch(int channel, const CallSpec& spec);
  // The compute stream now waits for the call.
  void AwaitOnDevice(const Ticket& ticket);
  // Around a wait of the training thread. `what` may say more than the call's own.
  void Block(const Ticket& ticket, std::string_view what = "");
  void Resume();

  void Raised(std::string_view exception);
  void Exited(int status);
  // Only the first report is kept.
  void SaveReport(Finding finding, std::string_view report);

  // These take no lock, and are safe in a signal handler.
  void Heartbeat();
  void NoteSignal(int number);

 private:
  class Change;

  format::Text Intern(std::string_view text);
  void Log(EventKind kind, format::Text what, format::Text site = 0, int64_t bytes = 0);

  int descriptor_ = -1;
  format::Record* record_ = nullptr;
  std::mutex mutex_;
  std::map<std::string, format::Text, std::less<>> texts_;
  std::map<std::string, int> channels_;
  size_t channels_between_two_ = 0;
  uint64_t route_digest_ = 0;
};

}  // namespace freestep::watchdog
