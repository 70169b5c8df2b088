#include "tests/engine/script.h"

#include <algorithm>
#include <climits>
#include <numeric>

#include "engine/coordinator/weights.h"
#include "engine/device/host_device.h"
#include "engine/gradients/gradients.h"
#include "tests/engine/models.h"

namespace freestep {
namespace {

using Kind = Line::Kind;

constexpr int64_t kNumel = 16;

// Moves nothing. A transfer is never done before it is waited for.
class Scribe : public Transport {
 public:
  explicit Scribe(std::vector<Line>& lines) : lines_(lines) {}

  std::string name() const override { return "scribe"; }
  int rank() const override { return 0; }
  int world() const override { return 1; }

  std::shared_ptr<Region> AllocateShards(const ShardSpec& spec,
                                         const Purpose& /*purpose*/) override {
    return std::make_shared<Memory>(spec.bytes);
  }
  std::shared_ptr<Region> AllocateSums(const SumSpec& spec, const Purpose& /*purpose*/) override {
    return std::make_shared<Memory>(spec.bytes);
  }
  std::shared_ptr<Event> Fetch(const Region& /*region*/, const Extent& extent,
                               std::byte* /*to*/) override {
    return Need({Kind::kFetch, extent.index});
  }
  std::shared_ptr<Event> Add(const Region& /*region*/, int bucket,
                             std::span<const Contribution> /*parts*/,
                             const std::string& /*label*/) override {
    return Need({Kind::kAdd, bucket});
  }
  void Await(const std::shared_ptr<Event>& arrival) override { arrival->Wait(); }
  void Flush() override { lines_.push_back({Kind::kFlush}); }
  void BeginPass(const Region& /*region*/, Pass pass) override {
    lines_.push_back({Kind::kBeginPass, static_cast<int>(pass)});
  }
  void Use(const Region& /*region*/, int extent) override {
    lines_.push_back({Kind::kUse, extent});
  }
  void EndBackward() override { lines_.push_back({Kind::kEndBackward}); }
  void Fence(const Purpose& /*purpose*/) override { lines_.push_back({Kind::kFence}); }

  void Expose(const Region& /*region*/, const Extent& /*extent*/) override {}
  void Collect(const Region& /*region*/, std::byte* /*to*/, const Purpose& purpose) override {
    Fence(purpose);
  }
  void Replicate(const Region& /*region*/, std::span<const Extent> /*ranges*/,
                 const Purpose& purpose) override {
    Fence(purpose);
  }
  void Gate(const ForeignCall& call) override { Fence(call.purpose); }
  void Leave() override { Fence({}); }

 private:
  struct Memory : Region {
    explicit Memory(int64_t size) : bytes(size) {}
    std::byte* local() const override { return bytes.data(); }
    std::byte* offloaded() const override { return nullptr; }
    mutable std::vector<std::byte> bytes;
  };

  struct Transfer : Event {
    Transfer(std::vector<Line>& lines, int number) : lines(lines), number(number) {}
    bool Done() override { return false; }
    void Wait() override { lines.push_back({Kind::kWait, number}); }
    std::vector<Line>& lines;
    int number;
  };

  std::shared_ptr<Event> Need(const Line& line) {
    lines_.push_back(line);
    return std::make_shared<Transfer>(lines_, transfers_++);
  }

  std::vector<Line>& lines_;
  int transfers_ = 0;
};

}  // namespace

std::vector<Line> WriteScript(const Plot& plot, const std::vector<Step>& steps) {
  std::vector<Line> lines;
  Scribe scribe(lines);
  ThreadScheduler scheduler(INT_MAX);
  HostDevice device(scheduler);
  const auto layout = std::make_shared<Layout>(BuildLayout(Stack(plot.layers, kNumel), 2 * kNumel));
  std::vector<ParamId> all(plot.layers);
  std::ranges::iota(all, 0);
  const Budget budget{plot.resident * kNumel, plot.prefetch * kNumel};
  auto weights = Weights::Create(layout, {"", budget, {}}, device, scribe);
  const auto gradients =
      Gradients::Create(layout, PlanStriped(layout->model, all, Summing::kAtOwners, 0, 1), kNumel,
                        "", device, scribe);
  const Buffer gradient = device.Allocate(4 * kNumel);
  const auto use = [&](int layer) {
    weights->Acquire(layer);
    weights->Release(layer);
  };
  weights->Publish("");
  for (const Step& step : steps) {
    for (const auto& [route, trains] : step) {
      weights->BeginPass(trains ? Pass::kForward : Pass::kInference);
      std::ranges::for_each(route, use);
      if (!trains) continue;
      weights->BeginPass(Pass::kBackward);
      for (const int layer : std::vector(route.rbegin(), route.rend())) {
        use(layer);
        gradients->Add({layer, gradient});
      }
      gradients->EndBackward();
    }
    gradients->Settle();
    weights->Quiesce(all, "");
    gradients->Clear();
    weights->Publish("");
    lines.push_back({Kind::kStepped});
  }
  weights = nullptr;
  scribe.Leave();
  return lines;
}

}  // namespace freestep
