#include "engine/transport/collective/link.h"

#include <exception>
#include <limits>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "engine/transport/purpose.h"

namespace freestep::collective {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

}  // namespace

Link::Link(std::unique_ptr<Mail> mail, std::shared_ptr<Backend> backend, Scheduler& scheduler,
           Observer& observer, Seconds timeout)
    : backend_(std::move(backend)),
      scheduler_(scheduler),
      observer_(observer),
      timeout_(timeout),
      device_deadline_(kNever),
      mail_(std::move(mail)) {
  const auto lost = [this](const Loss& loss) {
    if (Note(loss)) observer_.Lost(loss);
  };
  mail_->Watch({lost, [this] { Tick(); }});
}

Link::~Link() { mail_->Dismiss(); }

void Link::During(Activity activity, absl::FunctionRef<void()> work) {
  activity_ = std::move(activity);
  const auto fail = [this](std::string_view cause) {
    Fail({absl::StrCat("rank ", rank(), " failed at ", activity_.text, ": ", std::string(cause))});
  };
  try {
    ThrowIfFailed();
    work();
  } catch (const SharedError&) {
    throw;
  } catch (const Error& error) {
    fail(error.cause());
    throw;
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    fail(text.substr(0, text.find('\n')));
    throw;
  }
}

void Link::Post(std::string own) {
  observer_.Launch();
  mail_->Post(std::move(own));
}

std::vector<std::string> Link::Receive() {
  std::vector<std::string> messages;
  Block([&](Backend::Check check) {
    std::optional<std::vector<std::string>> polled;
    while (!(polled = mail_->Poll())) check();
    messages = *std::move(polled);
  });
  return messages;
}

std::vector<std::string> Link::Exchange(const std::string& own) {
  Post(own);
  return Receive();
}

void Link::Launch(absl::FunctionRef<void(Backend::Check)> call) {
  ThrowIfFailed();
  observer_.Launch();
  Block(call);
}

void Link::Wait(Event& event) {
  Block([&](Backend::Check /*check*/) {
    device_deadline_ = (scheduler_.Elapsed() + timeout_).count();
    const absl::Cleanup done = [this] { device_deadline_ = kNever; };
    event.Wait();
  });
  ThrowIfFailed();
  backend_->CheckHealth();
}

void Link::Block(absl::FunctionRef<void(Backend::Check)> wait) {
  if (!activity_.parked) observer_.Wait(activity_.text);
  const absl::Cleanup depart = [this] {
    if (!activity_.parked) observer_.Depart();
  };
  const Seconds deadline = scheduler_.Elapsed() + timeout_;
  wait([&] {
    ThrowIfFailed();
    scheduler_.CheckInterrupts();
    if (scheduler_.Elapsed() <= deadline) return;
    Fail({WaitedTooLong(rank(), timeout_.count(), activity_.text, "other ranks")});
    ThrowIfFailed();
  });
}

void Link::ThrowIfFailed() {
  if (const std::optional<Loss> loss = failure()) {
    if (!explanation_) explanation_ = observer_.ExplainLoss();
    throw Error("", loss->cause, "\nThe job cannot go on, and rank ", rank(), " stops at ",
                activity_.text, ".\n", *explanation_);
  }
}

void Link::Fail(const Loss& loss) {
  if (!failure()) mail_->Raise(loss);
  Note(loss);
}

void Link::FailTogether(const std::string& cause) {
  Note({cause});
  explanation_ = "";
  mail_->Dismiss();
  throw Error("", cause);
}

std::optional<Loss> Link::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

// The failure is known before the abort lets any wait end.
bool Link::Note(const Loss& loss) {
  {
    const std::lock_guard lock(mutex_);
    if (failure_) return false;
    failure_ = loss;
  }
  backend_->Abort();
  return true;
}

// The training thread may be waiting for a GPU that waits for a failed collective.
void Link::Tick() {
  if (failure()) return;
  try {
    backend_->CheckHealth();
    if (scheduler_.Elapsed().count() > device_deadline_) {
      throw Error("a transfer has not ended within ", timeout_.count(), " s");
    }
  } catch (const Error& error) {
    const Loss loss{absl::StrCat("on rank ", rank(), ", ", error.cause())};
    Fail(loss);
    observer_.Lost(loss);
  }
}

}  // namespace freestep::collective
