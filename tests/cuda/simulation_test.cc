// The simulator's schedules on the CUDA back end, and what they cannot show.
#include "tests/engine/simulation.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "engine/coordinator/replica.h"
#include "engine/coordinator/weights.h"
#include "engine/gradients/gradients.h"
#include "tests/cuda/cuda_rank.h"
#include "tests/engine/models.h"

namespace freestep {
namespace {

using ::testing::Each;

class OnCuda : public ::testing::TestWithParam<Placement> {
 protected:
  void Run(int world, int seeds, const std::function<void(CudaRank&, Transport&)>& body) {
    for (int seed = 0; seed < seeds && !HasFailure(); ++seed) {
      FakeCluster cluster(world, {}, GetParam());
      SimulateRanks(world, seed, cluster, [&](SimulatedRank& self, Transport& transport) {
        body(static_cast<CudaRank&>(self), transport);
      });
    }
  }
};

constexpr int kLayers = 6;
constexpr int64_t kNumel = 60;
constexpr int64_t kBytes = 4 * kNumel;

// A stack of layers whose weights are all `value`, with room for two.
struct Stacked {
  Stacked(CudaRank& self, Transport& transport, Summing summing = Summing::kAtOwners)
      : self(self), world(transport.world()) {
    weights = Weights::Create(layout, {.name = "a", .budget = {2 * kNumel, 0}, .contiguous = {}},
                              self.device(), transport);
    const std::vector<ParamId> all{0, 1, 2, 3, 4, 5};
    gradients =
        Gradients::Create(layout, PlanStriped(layout->model, all, summing, transport.rank(), world),
                          kNumel, "a", self.device(), transport);
    FillShards(1);
    weights->Publish("the set-up");
  }

  void Fill(std::byte* data, int64_t count, float value) const {
    self.Compute(Writes(data, 4 * count),
                 [=] { std::fill_n(reinterpret_cast<float*>(data), count, value); });
  }

  void Expect(std::byte* data, int64_t count, float value) const {
    self.Compute(Reads(data, 4 * count), [=] {
      EXPECT_THAT(std::span(reinterpret_cast<float*>(data), count), Each(value));
    });
  }

  void FillShards(float value) const {
    for (int layer = 0; layer < kLayers; ++layer) {
      Fill(weights->shard(layer).get(), kNumel / world, value);
    }
  }

  void Use(int layer, float value = 1) const {
    weights->Acquire(layer);
    Expect(weights->buffer(layer).get(), kNumel, value);
    weights->Release(layer);
  }

  void Forward(float value = 1) const {
    weights->BeginPass(Pass::kForward);
    for (int layer = 0; layer < kLayers; ++layer) Use(layer, value);
  }

  void AddGradient(int layer) const {
    const Buffer gradient = self.device().Allocate(kBytes);
    Fill(gradient.get(), kNumel, 1);
    gradients->Add({layer, gradient});
  }

  ~Stacked() { self.gpu().Finish(nullptr); }

  CudaRank& self;
  int world;
  std::shared_ptr<const Layout> layout =
      std::make_shared<Layout>(BuildLayout(Stack(kLayers, kNumel), 2 * kNumel));
  std::unique_ptr<Weights> weights;
  std::unique_ptr<Gradients> gradients;
};

TEST_P(OnCuda, DivergentJobsNeverRaceOrDeadlock) {
  Coverage coverage;
  for (const int world : {1, 2, 3, 4, 8}) {
    for (int job = 0; job < 96 / world && !HasFailure(); ++job) {
      FakeCluster cluster(world, {.one_queue = job % 3 == 0}, GetParam());
      Simulate(world, 10'000 * world + job, cluster, coverage);
      for (const fake::Gpu& gpu : cluster.machine().gpus) EXPECT_EQ(gpu.allocated_bytes(), 0);
    }
  }
  EXPECT_GT(coverage.gradients, 2000);
  EXPECT_GT(coverage.evicted_and_fetched_again, 200);
}

TEST_P(OnCuda, AUnitTakesOneLaunchOrCopyAndTheHostNeverWaits) {
  for (const Summing summing : {Summing::kAtOwners, Summing::kLocally}) {
    Run(3, 1, [&](CudaRank& self, Transport& transport) {
      const Stacked model(self, transport, summing);
      const fake::Gpu::Counts before = self.gpu().counts();
      model.Forward();
      model.Forward();
      const fake::Gpu::Counts after = self.gpu().counts();
      const int64_t fetched = model.weights->coordinator().stats().fetched / kNumel;
      EXPECT_GT(fetched, kLayers);
      const bool mirrored = GetParam() == Placement::kHost;
      EXPECT_EQ(after.launches - before.launches, mirrored ? 0 : fetched);
      EXPECT_EQ(after.copies - before.copies, mirrored ? fetched : 0);
      for (int layer = kLayers - 1; layer >= 0; --layer) {
        model.Use(layer);
        model.AddGradient(layer);
      }
      model.gradients->EndBackward();
      EXPECT_EQ(self.gpu().counts().host_waits, before.host_waits);
      model.Expect(model.gradients->Settle().get(), model.gradients->partition_numel(), 3);
    });
  }
}

TEST_P(OnCuda, TheModelMayChangeStreamsAtAnyTime) {
  Run(2, 10, [](CudaRank& self, Transport& transport) {
    const Stacked model(self, transport);
    for (const int layer : {0, 0, 1, 1, 0, 2, 3, 3, 4, 0, 5, 1}) {
      self.SwitchStreams();
      model.Use(layer);
    }
    // The last to hold a buffer may be a tensor on any thread.
    self.SwitchStreams();
    model.Use(2);
    Buffer view = model.weights->buffer(2);
    self.SwitchStreams();
    model.weights->EvictIdle();
    model.Expect(view.get(), kNumel, 1);
    view = nullptr;
  });
}

TEST_P(OnCuda, AGradientThatComesTwiceInOneBucketIsAddedTwice) {
  Run(2, 2, [](CudaRank& self, Transport& transport) {
    Stacked model(self, transport);
    model.gradients = Gradients::Create(
        model.layout,
        PlanStriped(model.layout->model, {0}, Summing::kAtOwners, transport.rank(), 2),
        100 * kNumel, "b", self.device(), transport);
    model.AddGradient(0);
    model.AddGradient(0);
    model.Expect(model.gradients->Settle().get(), kNumel / 2, 4);
  });
}

TEST_P(OnCuda, ShardsThatWereChangedInPlaceReachTheOthers) {
  for (int seed = 0; seed < 10; ++seed) {
    FakeCluster cluster(2, {}, GetParam());
    SimulateGroup(2, seed, cluster,
                  [&](SimulatedRank& self, const std::shared_ptr<PeerGroup>& group) {
                    const auto transport = cluster.Connect(group, self);
                    {
                      const Stacked model(static_cast<CudaRank&>(self), *transport);
                      group->Fence({"a barrier that knows no streams"});
                      model.FillShards(2);
                      model.weights->ExposeAll();
                      group->Fence({"another"});
                      model.Forward(2);
                    }
                    transport->Leave();
                  });
  }
}

TEST_P(OnCuda, AModelCanBeDroppedWithTransfersUnderWay) {
  for (const Summing summing : {Summing::kAtOwners, Summing::kLocally}) {
    Run(2, 10, [&](CudaRank& self, Transport& transport) {
      Stacked model(self, transport, summing);
      model.Forward();
      model.Use(0);
      model.weights = nullptr;
      model.AddGradient(0);
      model.gradients = nullptr;
      transport.Fence({"the next engine"});
    });
  }
}

TEST_P(OnCuda, ARankThatEndsEarlyKeepsItsMemoryForTheOthers) {
  Run(3, 5, [](CudaRank& self, Transport& transport) {
    const Stacked model(self, transport);
    for (int pass = 0; pass < 3 * transport.rank(); ++pass) model.Forward();
    self.gpu().Finish(nullptr);
    transport.Leave();
    // Its shards are in the mirror, if there is one.
    self.gpu().Exit();
  });
}

TEST_P(OnCuda, EveryReplicaGetsEveryRangeOfEveryStep) {
  Run(3, 10, [](CudaRank& self, Transport& transport) {
    constexpr int64_t kRange = 6;
    Replica replica(kRange, "a", transport);
    std::byte* flat = replica.buffer().get();
    for (int64_t step = 0; step < 3; ++step) {
      std::byte* own = flat + transport.rank() * kRange;
      const auto value = static_cast<std::byte>(10 * step + transport.rank());
      self.Compute(Writes(own, kRange), [=] { std::fill_n(own, kRange, value); });
      replica.Publish();
      self.Compute(Reads(flat, 3 * kRange), [=] {
        for (int at = 0; at < 3 * kRange; ++at) {
          EXPECT_EQ(flat[at], std::byte(10 * step + at / kRange));
        }
      });
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Placements, OnCuda,
                         ::testing::Values(Placement::kDevice, Placement::kHost),
                         [](const auto& test) {
                           return test.param == Placement::kHost ? "Host" : "Device";
                         });

}  // namespace
}  // namespace freestep
