// The collective transport on fake GPUs, over the fake NCCL and through the host.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <nccl.h>

#include <algorithm>

#include "engine/transport/collective/nccl_backend.h"
#include "tests/cuda/cuda_rank.h"
#include "tests/engine/network.h"
#include "tests/engine/simulation.h"

namespace freestep {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class GpusOnANetwork : public FakeCluster {
 public:
  GpusOnANetwork(int world, int variant, bool nccl = true)
      : FakeCluster(world, {.one_queue = variant % 3 == 0}, std::nullopt),
        network_(world, variant),
        nccl_(nccl) {}

  std::unique_ptr<Transport> Connect(std::shared_ptr<PeerGroup> group,
                                     SimulatedRank& self) override {
    const auto framework = static_cast<CudaRank&>(self).framework();
    return network_.Connect(
        group->rank(), self,
        nccl_ ? collective::MakeNcclBackend(framework, group->rank(), group->world()) : nullptr);
  }

 private:
  Network network_;
  bool nccl_;
};

TEST(Collective, DivergentJobsOnGpusBreakNoRule) {
  Coverage coverage;
  for (int job = 0; job < 36 && !HasFailure(); ++job) {
    const int world = 1 + job % 4;
    GpusOnANetwork cluster(world, job, job % 5 != 0);
    Simulate(world, 50'000 + job, cluster, coverage);
    for (const fake::Gpu& gpu : cluster.machine().gpus) EXPECT_EQ(gpu.allocated_bytes(), 0);
  }
  EXPECT_GT(coverage.gradients, 1000);
}

// Each of three ranks adds `bits` to one sum at each owner.
void ExpectSum(uint16_t bits, DType dtype, bool fp32_only, float expected) {
  GpusOnANetwork cluster(3, 1);
  SimulateRanks(3, 0, cluster, [&](SimulatedRank& self, Transport& transport) {
    const auto sums = transport.AllocateSums({4, {}, {{{0, 4}}}, false, fp32_only}, {"the set-up"});
    const Buffer term = self.device().Allocate(2);
    self.device().compute().Copy({{reinterpret_cast<std::byte*>(&bits), term.get(), 2}});
    std::vector<Contribution> parts(3, {0, 0, term.get(), dtype, 0.5, 1});
    for (int owner = 0; owner < 3; ++owner) parts[owner].owner = owner;
    transport.Add(*sums, 0, parts, "")->Wait();
    EXPECT_EQ(*reinterpret_cast<float*>(sums->local()), expected);
  });
}

TEST(Nccl, ASumOfLargeHalvesDoesNotOverflow) { ExpectSum(0x7800, DType::kFloat16, false, 49'152); }

TEST(Nccl, SumsIn16BitsUnlessToldOtherwise) {
  constexpr uint16_t k129 = 0x4301;
  ExpectSum(k129, DType::kBFloat16, false, 388 * 0.5);
  ExpectSum(k129, DType::kBFloat16, true, 387 * 0.5);
}

TEST(Nccl, AFailedNetworkEndsEveryRankBeforeItsStep) {
  GpusOnANetwork cluster(2, 1);
  SimulateRanks(2, 0, cluster, [&](SimulatedRank& self, Transport& transport) {
    const auto sums = transport.AllocateSums({.bytes = 4, .local = true}, {"the set-up"});
    const Buffer partition = self.device().Allocate(4);
    transport.Gate({{"a barrier"}, "all", 2});
    cluster.machine().network_down = true;
    EXPECT_THAT([&] { transport.Collect(*sums, partition.get(), {"the step"}); },
                ThrowsMessage<Error>(HasSubstr("network error")));
    EXPECT_THAT([&] { transport.Fence({"publishing"}); },
                ThrowsMessage<Error>(HasSubstr("failed at the step")));
  });
}

// Two adds of `term`. The first is on the GPU, and nothing has waited for it.
std::shared_ptr<Event> StartAdds(Transport& transport, const Region& sums, const Buffer& term) {
  const std::vector<Contribution> parts{{0, 0, term.get(), DType::kFloat32, 1, 1}};
  const auto add = [&] {
    std::shared_ptr<Event> added = transport.Add(sums, 0, parts, "");
    transport.Flush();
    return added;
  };
  std::shared_ptr<Event> first = add();
  add();
  return first;
}

TEST(Nccl, AGradientCanBeFreedOnceTheWaitForItHasFailed) {
  for (int seed = 0; seed < 8; ++seed) {
    GpusOnANetwork cluster(1, 1);
    SimulateRanks(1, seed, cluster, [](SimulatedRank& self, Transport& transport) {
      const auto sums = transport.AllocateSums({4, {}, {{{0, 4}}}}, {"the set-up"});
      const Buffer term = self.device().Allocate(4);
      const std::shared_ptr<Event> added = StartAdds(transport, *sums, term);
      dynamic_cast<collective::CollectiveTransport&>(transport).Abandon("a crash");
      EXPECT_THAT([&] { added->Wait(); }, ThrowsMessage<Error>(HasSubstr("a crash")));
    });
  }
}

TEST(Nccl, TheTransportCanBeDroppedWithTransfersUnderWay) {
  for (int seed = 0; seed < 8; ++seed) {
    GpusOnANetwork cluster(1, 1);
    SimulateGroup(1, seed, cluster, [&](SimulatedRank& self, std::shared_ptr<PeerGroup> group) {
      std::unique_ptr<Transport> transport = cluster.Connect(std::move(group), self);
      // They outlive the transport, since freeing them would wait for the whole GPU.
      const auto sums = transport->AllocateSums({4, {}, {{{0, 4}}}}, {"the set-up"});
      const Buffer term = self.device().Allocate(4);
      StartAdds(*transport, *sums, term);
      transport = nullptr;
    });
    EXPECT_EQ(cluster.machine().gpus[0].allocated_bytes(), 0);
  }
}

// The faults of `misuse`, on one rank with a non-blocking communicator that is ready.
std::vector<std::string> Faults(
    const std::function<void(ncclComm_t, std::byte*, fake::Gpu&)>& misuse) {
  std::vector<std::string> faults;
  fake::Machine machine;
  machine.fault = [&](const std::string& text) { faults.push_back(text); };
  fake::Gpu& gpu = *(fake::Gpu::of_thread = &machine.gpus.emplace_back(machine, 0));
  fake::Gpu::made_current = 1;
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = nullptr;
  ncclResult_t state = ncclCommInitRankConfig(&comm, 1, id, 0, &config);
  ncclCommGetAsyncError(comm, &state);
  misuse(comm, gpu.AllocateCached(16, nullptr).get(), gpu);
  fake::Gpu::made_current = 0;
  return faults;
}

void Gather(ncclComm_t comm, std::byte* from, std::byte* to) {
  ncclResult_t state = ncclAllGather(from, to, 4, ncclUint8, comm, nullptr);
  ncclCommGetAsyncError(comm, &state);
}

TEST(FakeNccl, NoticesEachMisuse) {
  EXPECT_THAT(Faults([](auto comm, auto data, auto&) { Gather(comm, data, data); }),
              ::testing::IsEmpty());
  EXPECT_THAT(Faults([](auto comm, auto data, auto&) { Gather(comm, data, data + 1); }),
              Contains(HasSubstr("also touches")));
  EXPECT_THAT(Faults([](auto comm, auto data, auto&) {
                ncclAllGather(data, data, 4, ncclUint8, comm, nullptr);
                Gather(comm, data, data);
              }),
              Contains(HasSubstr("in progress")));
  EXPECT_THAT(Faults([](auto comm, auto data, auto&) {
                ncclCommAbort(comm);
                Gather(comm, data, data);
              }),
              Contains(HasSubstr("after its end")));
  EXPECT_THAT(Faults([](auto comm, auto data, auto&) {
                fake::Gpu::made_current = 0;
                Gather(comm, data, data);
              }),
              Contains(HasSubstr("current GPU")));
  EXPECT_THAT(Faults([](auto comm, auto data, fake::Gpu& gpu) {
                gpu.Collective(reinterpret_cast<cudaStream_t>(gpu.NewStream()));
                Gather(comm, data, data);
              }),
              Contains(HasSubstr("in either order")));
  EXPECT_THAT(Faults([](auto comm, auto data, fake::Gpu& gpu) {
                gpu.Compute(nullptr, {}, [comm] { ncclCommAbort(comm); });
                Gather(comm, data, data);
              }),
              Contains(HasSubstr("at once")));
}

}  // namespace
}  // namespace freestep
