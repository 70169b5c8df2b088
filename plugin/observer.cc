#include "plugin/observer.h"

#include <numeric>

#include "plugin/watch.h"

namespace freestep {
namespace {

using watchdog::Finding;
using watchdog::Recorder;

Finding FindingOf(Impasse impasse) {
  return impasse == Impasse::kDeadlock ? Finding::kDeadlock : Finding::kDivergence;
}

class WatchdogObserver : public Observer {
 public:
  explicit WatchdogObserver(int world) : fences_{"fences", std::vector<int>(world), true} {
    std::ranges::iota(fences_.members, 0);
    rounds_ = {"votes and transfers", fences_.members};
  }

  void Arrive(const std::string& purpose) override {
    const auto dog = CurrentWatchdog();
    if (!dog) return;
    Recorder& recorder = dog->recorder();
    // Fences compare their own purposes, so the record must not see a difference in them.
    const std::string site = CallSite();
    const Recorder::Ticket ticket =
        dog->Launch(recorder.OpenChannel(fences_),
                    {.what = "a fence", .site = site, .background = !OnTrainingThread()});
    if (OnTrainingThread()) recorder.Block(ticket, purpose);
  }

  void Depart() override {
    if (const auto dog = CurrentWatchdog(); dog && OnTrainingThread()) dog->recorder().Resume();
  }

  std::string ExplainLoss() override {
    const auto dog = CurrentWatchdog();
    return dog ? dog->ExplainLoss(1) : "";
  }

  // A rank that waits for something else makes these calls too, so they can prove no deadlock.
  void Launch() override {
    const auto dog = CurrentWatchdog();
    if (!dog) return;
    Recorder& recorder = dog->recorder();
    if (latest_.channel < 0) latest_.channel = recorder.OpenChannel(rounds_);
    latest_ = recorder.Launch(latest_.channel, {.what = "a round", .site = "", .background = true});
  }

  void Wait(const std::string& what) override {
    const auto dog = CurrentWatchdog();
    if (dog && OnTrainingThread()) dog->recorder().Block(latest_, what);
  }

  uint64_t Route() override {
    const auto dog = CurrentWatchdog();
    return dog ? dog->StrictRoute() : 0;
  }

  std::string Testify(Impasse impasse, const std::string& purpose) override {
    const auto dog = CurrentWatchdog();
    return dog ? dog->Testify(FindingOf(impasse), purpose) : "waits at " + purpose;
  }

  void Conclude(Impasse impasse, const std::vector<std::string>& by_rank) override {
    if (const auto dog = CurrentWatchdog()) dog->Conclude(FindingOf(impasse), by_rank);
  }

  void Lost(const Loss& loss) override {
    if (const auto dog = CurrentWatchdog()) {
      dog->HearOfLoss(loss.cut ? Finding::kCut : Finding::kLost, loss.cause);
    }
  }

 private:
  Recorder::ChannelSpec fences_;
  Recorder::ChannelSpec rounds_;
  Recorder::Ticket latest_;
};

}  // namespace

std::unique_ptr<Observer> ObserveForWatchdog(int world) {
  return std::make_unique<WatchdogObserver>(world);
}

}  // namespace freestep
