#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "engine/transport/collective/mail.h"

namespace freestep::collective {

// Mail over a tree of stream sockets: messages go up to rank 0 and come down together. A thread
// relays them, and the news of a socket that has closed or failed. With TCP keepalive, that tells a
// cut link from a rank that is merely slow or stopped, whose kernel still answers.
class SocketTree : public Mail {
 public:
  struct Link {
    int rank = 0;
    std::string host;
    int socket = -1;  // connected and blocking; the tree closes it
  };

  static int Parent(int rank) { return (rank - 1) / kChildren; }

  // `links` lead to this rank's parent and children.
  SocketTree(int rank, int world, const std::vector<Link>& links);
  SocketTree(const SocketTree&) = delete;
  SocketTree& operator=(const SocketTree&) = delete;
  ~SocketTree() override;

  int rank() const override { return rank_; }
  int world() const override { return world_; }
  void Post(std::string own) override;
  std::optional<std::vector<std::string>> Poll() override;
  void Watch(const Watcher& watcher) override;
  void Raise(const Loss& loss) override;
  void Dismiss() override;

 private:
  static constexpr int kChildren = 8;

  enum class Kind : uint8_t { kUp, kDown, kLoss, kCut, kDismissal };

  struct Neighbour : Link {
    std::optional<std::string> part = {};  // of this round, from a child
    bool dismissed = false;
    bool closed = false;
  };

  void Relay();
  std::optional<Loss> Receive(Neighbour& from);
  std::optional<Loss> FindAbsentee();
  // These need the mutex.
  void SendUp();
  void SendDown(std::string all);
  static void Send(const Neighbour& to, Kind kind, const std::string& body);

  int rank_;
  int world_;
  Watcher watcher_;
  pid_t process_;
  std::mutex mutex_;  // for the rest, and for writes to the sockets
  std::condition_variable delivered_;
  std::vector<Neighbour> neighbours_;
  std::optional<std::string> own_;
  std::optional<std::string> all_;
  bool awaiting_ = false;
  bool raised_ = false;
  bool stopping_ = false;
  std::unique_ptr<std::thread> thread_;
};

}  // namespace freestep::collective
