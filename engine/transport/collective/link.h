#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "engine/device/scheduler.h"
#include "engine/transport/collective/backend.h"
#include "engine/transport/collective/mail.h"
#include "engine/transport/observer.h"

namespace freestep::collective {

// A rank's connection to the others. Every wait for them goes through here, and ends with an error
// once the job has failed anywhere, on an interrupt, or after the timeout. One thread at a time may
// use it, unless a call says otherwise.
class Link {
 public:
  // What the rank waits in.
  struct Activity {
    std::string text;     // completes "waited at ..."
    bool parked = false;  // the observer knows of it already
  };

  // `scheduler` and `observer` outlive it.
  Link(std::unique_ptr<Mail> mail, std::shared_ptr<Backend> backend, Scheduler& scheduler,
       Observer& observer, Seconds timeout);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link();

  int rank() const { return mail_->rank(); }
  int world() const { return mail_->world(); }
  Backend& backend() const { return *backend_; }

  // Runs `work`, unless the job has failed. If it throws anything but SharedError, the ranks are
  // out of step, and the job fails.
  void During(Activity activity, absl::FunctionRef<void()> work);

  // As in Mail.
  void Post(std::string own);
  std::vector<std::string> Receive();
  std::vector<std::string> Exchange(const std::string& own);
  void Dismiss() { mail_->Dismiss(); }

  // Runs one call of the back end.
  void Launch(absl::FunctionRef<void(Backend::Check)> call);
  // Waits for what has been launched before `event`, and throws unless its results are good.
  void Wait(Event& event);

  // These two are thread-safe. The first failure is the one that counts.
  void Fail(const Loss& loss);
  std::optional<Loss> failure();
  // Fails with a cause that all ranks have found together, and throws.
  [[noreturn]] void FailTogether(const std::string& cause);

 private:
  void Block(absl::FunctionRef<void(Backend::Check)> wait);
  void ThrowIfFailed();
  bool Note(const Loss& loss);
  void Tick();

  std::shared_ptr<Backend> backend_;
  Scheduler& scheduler_;
  Observer& observer_;
  Seconds timeout_;
  Activity activity_;
  std::optional<std::string> explanation_;
  std::atomic<double> device_deadline_;
  std::mutex mutex_;  // for the next
  std::optional<Loss> failure_;
  std::unique_ptr<Mail> mail_;  // last, since its thread uses the rest
};

}  // namespace freestep::collective
