#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace freestep {

// Why a job cannot go on, for ranks that did nothing wrong themselves.
struct Loss {
  std::string cause;
  bool cut = false;  // a host has stopped answering
};

// Why all ranks have found, together, that the job cannot go on.
enum class Impasse : uint8_t { kDeadlock, kDivergence };

// Hears of a rank's waits for other ranks, on the thread that waits. This one ignores them.
class Observer {
 public:
  virtual ~Observer() = default;

  // Around a fence.
  virtual void Arrive(const std::string& /*purpose*/) {}
  virtual void Depart() {}
  // What is known of a rank that has gone, in lines of their own; or nothing.
  virtual std::string ExplainLoss() { return ""; }

  // The rest is for the collective transport, whose ranks may be on other hosts.

  // This rank starts a vote or a transfer, as all do in one order.
  virtual void Launch() {}
  // It waits for that, outside a fence or gate, until Depart.
  virtual void Wait(const std::string& /*what*/) {}
  // A digest that must be the same on all ranks that meet.
  virtual uint64_t Route() { return 0; }
  // This rank's part of the report on an impasse. Conclude gets all, and may end the process.
  virtual std::string Testify(Impasse /*impasse*/, const std::string& /*purpose*/) { return ""; }
  virtual void Conclude(Impasse /*impasse*/, const std::vector<std::string>& /*by_rank*/) {}
  // On any thread. The training thread may be blocked where the transport cannot reach it.
  virtual void Lost(const Loss& /*loss*/) {}
};

}  // namespace freestep
