#include "engine/transport/peer_probe.h"

#include <algorithm>
#include <string>
#include <vector>

#include "engine/device/accelerator.h"
#include "engine/transport/peer_transport.h"

namespace freestep {
namespace {

// Odd, and several tiles long.
constexpr int64_t kCount = 40'001;
constexpr int64_t kBytes = kCount * sizeof(float);

// Small integers, so that their sums are exact.
std::vector<float> Pattern(int rank, int round) {
  std::vector<float> values(kCount);
  for (int64_t at = 0; at < kCount; ++at) {
    values[at] = static_cast<float>(1 + (at * (2 * rank + 3) + round) % 8191);
  }
  return values;
}

// Some platforms grant peer access and then lose or garble the data. The second round would show a
// stale cache.
class Probe {
 public:
  Probe(PeerGroup& group, Device& device, Transport& transport)
      : group_(group),
        device_(device),
        transport_(transport),
        shards_(transport.AllocateShards({kBytes, kBytes * group.world()}, purpose_)),
        sums_(transport.AllocateSums({kBytes, {{group.rank(), 0, 0, kBytes}}}, purpose_)),
        scratch_(device.Allocate(kBytes)) {}

  void Run() {
    for (int round = 0; round < 2; ++round) {
      const std::vector<float> own = Pattern(group_.rank(), round);
      device_.compute().Copy(
          {{reinterpret_cast<const std::byte*>(own.data()), shards_->local(), kBytes}});
      transport_.Expose(*shards_, ShardOf(group_.rank(), 1));
      transport_.Fence(purpose_);
      group_.Agree(purpose_, [&] { CheckFetches(round); });
      CheckAdds(round);
    }
  }

 private:
  // One segment goes through a copy engine, and two through a kernel.
  static Extent ShardOf(int owner, int segments) {
    const int64_t cut = segments == 1 ? kBytes : 100;
    Extent extent{"freestep: probe", owner * kBytes, kBytes, {{owner, 0, 0, cut}}};
    if (cut < kBytes) extent.table.push_back({owner, cut, cut, kBytes - cut});
    return extent;
  }

  void CheckFetches(int round) {
    for (int owner = 0; owner < group_.world(); ++owner) {
      for (const int segments : {1, 2}) {
        device_.compute().Zero({{scratch_.get(), kBytes}});
        transport_.Fetch(*shards_, ShardOf(owner, segments), scratch_.get())->Wait();
        if (Scratch() != Pattern(owner, round)) {
          throw Error("what was fetched from rank ", owner, " is not what that rank wrote");
        }
      }
    }
  }

  void CheckAdds(int round) {
    std::vector<Contribution> bucket;
    std::vector<float> expected(kCount);
    for (int peer = 0; peer < group_.world(); ++peer) {
      bucket.push_back({peer, 0, shards_->local(), DType::kFloat32, 1, kCount});
      std::ranges::transform(expected, Pattern(peer, round), expected.begin(), std::plus());
    }
    transport_.Add(*sums_, 0, bucket, "freestep: probe");
    device_.compute().Zero({{scratch_.get(), kBytes}});
    transport_.Collect(*sums_, scratch_.get(), purpose_);
    group_.Agree(purpose_, [&] {
      if (Scratch() != expected) throw Error("the sums are not what the other ranks added");
    });
  }

  std::vector<float> Scratch() {
    std::vector<float> values(kCount);
    device_.compute().Copy({{scratch_.get(), reinterpret_cast<std::byte*>(values.data()), kBytes}});
    device_.compute().Synchronize();
    return values;
  }

  const Purpose purpose_{"the start-up probe"};
  PeerGroup& group_;
  Device& device_;
  Transport& transport_;
  std::shared_ptr<Region> shards_;
  std::shared_ptr<Region> sums_;
  Buffer scratch_;
};

std::unique_ptr<Transport> Try(const std::shared_ptr<PeerGroup>& group, Device& device,
                               Scheduler& scheduler, Placement placement,
                               const std::string& remark = "") {
  auto transport = std::make_unique<PeerTransport>(group, device, scheduler, placement, remark);
  // Frees the probe's memory, now that no rank has it mapped.
  const auto finish = [&] { transport->Fence({"the end of the start-up probe"}); };
  try {
    Probe(*group, device, *transport).Run();
  } catch (const SharedError&) {
    finish();
    throw;
  }
  finish();
  return transport;
}

}  // namespace

std::unique_ptr<Transport> ConnectPeers(const std::shared_ptr<PeerGroup>& group, Device& device,
                                        Scheduler& scheduler, std::optional<Placement> wanted) {
  Accelerator* accelerator = device.accelerator();
  const char* setting = !wanted ? "auto" : wanted == Placement::kHost ? "host" : "device";
  const Purpose purpose{absl::StrCat("start-up on ", accelerator != nullptr ? "a GPU" : "the CPU",
                                     " with placement ", setting)};
  group->Fence(purpose);
  if (accelerator == nullptr && wanted == Placement::kDevice) {
    throw Error(R"("placement" is "device", but this job runs on the CPU. Use "auto".)");
  }
  if (accelerator == nullptr || wanted == Placement::kHost) {
    return Try(group, device, scheduler, Placement::kHost);
  }
  try {
    if (!wanted && group->world() > 1) {
      group->Agree(purpose, [&] { accelerator->CheckPeerAccessIsAdvisable(); });
    }
    return Try(group, device, scheduler, Placement::kDevice);
  } catch (const SharedError& error) {
    if (wanted) throw Error(R"("placement" is "device", but )", error.cause(), R"(. Use "auto".)");
    return Try(group, device, scheduler, Placement::kHost, error.cause());
  }
}

}  // namespace freestep
