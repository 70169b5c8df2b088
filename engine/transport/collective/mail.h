#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "engine/transport/observer.h"

namespace freestep::collective {

// Carries votes between the hosts' processors. It never touches a GPU.
class Mail {
 public:
  // Both are called on a thread of the mail's own, until it is destroyed.
  struct Watcher {
    std::function<void(const Loss&)> lost;
    std::function<void()> tick;  // a few times a second
  };

  virtual ~Mail() = default;

  virtual int rank() const = 0;
  virtual int world() const = 0;

  // Starts a round, once Poll has returned the last one. It waits for no other rank.
  virtual void Post(std::string own) = 0;
  // The messages of all ranks, by rank; or nothing, after a short wait.
  virtual std::optional<std::vector<std::string>> Poll() = 0;

  // The rest is for mail that can tell when ranks are lost. Call Watch first, and once.
  virtual void Watch(const Watcher& /*watcher*/) {}
  // Tells the other ranks. Thread-safe.
  virtual void Raise(const Loss& /*loss*/) {}
  // From now on, the end of this process is no loss.
  virtual void Dismiss() {}
};

}  // namespace freestep::collective
