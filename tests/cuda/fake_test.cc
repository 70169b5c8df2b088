// The fake itself: each kind of mistake is a fault. mutate_waits.py shows the same on the engine.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/cuda/cuda_rank.h"

namespace freestep {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Fake : public ::testing::Test {
 protected:
  Fake() {
    machine.fault = [this](const std::string& text) { faults.push_back(text); };
    fake::Gpu::of_thread = &gpu;
    fake::Gpu::made_current = 1;
    cudaStreamCreateWithPriority(&side, cudaStreamNonBlocking, 0);
    cudaEventCreateWithFlags(&event, 0);
  }
  ~Fake() override { cudaEventDestroy(event); }

  std::vector<std::string> faults;
  fake::Machine machine;
  fake::Gpu& gpu = machine.gpus.emplace_back(machine, 0);
  cudaStream_t side = nullptr;
  cudaEvent_t event = nullptr;
};

TEST_F(Fake, WorkRunsOnlyWhenItIsWaitedFor) {
  bool ran = false;
  gpu.Compute(side, {}, [&] { ran = true; });
  cudaEventRecord(event, side);
  EXPECT_EQ(cudaEventQuery(event), cudaErrorNotReady);
  EXPECT_FALSE(ran);
  cudaEventSynchronize(event);
  EXPECT_TRUE(ran);
}

TEST_F(Fake, AReleaseThatNoEventOrdersIsAFaultAndPoisons) {
  Buffer buffer = gpu.AllocateCached(8, nullptr);
  std::byte* data = buffer.get();
  *data = std::byte{1};
  gpu.Compute(side, {Reads(data, 8)}, [data] { EXPECT_EQ(*data, kPoison); });
  buffer = nullptr;
  cudaDeviceSynchronize();
  EXPECT_THAT(faults, ElementsAre(HasSubstr("may still be reading")));
}

TEST_F(Fake, AnUnrecordedEventIsAFault) {
  cudaStreamWaitEvent(side, event, 0);
  EXPECT_THAT(faults, ElementsAre(HasSubstr("never recorded")));
}

TEST_F(Fake, FreeingWhatAnotherProcessHasMappedIsAFault) {
  std::byte* data = gpu.Allocate(8);
  machine.gpus.emplace_back(machine, 1).Import(gpu.Export(data));
  cudaFree(data);
  EXPECT_THAT(faults, ElementsAre(HasSubstr("while another process has it")));
}

TEST_F(Fake, UnmappedMemoryAndTheWrongThreadAreFaults) {
  const std::byte on_the_stack{};
  gpu.Compute(side, {Reads(&on_the_stack, 1)}, [] {});
  fake::Gpu::made_current = 0;
  cudaEventRecord(event, side);
  fake::Gpu::made_current = 1;
  EXPECT_THAT(faults, ElementsAre(HasSubstr("not mapped"), HasSubstr("current GPU")));
}

TEST_F(Fake, UnderTheContextLockACallWaitsForACollective) {
  fake::Gpu& other = machine.gpus.emplace_back(machine, 1);
  int sleeps = 0;
  gpu.sleep = [&](const auto& /*word*/, uint32_t /*seen*/) {
    ++sleeps;
    other.Collective(nullptr);
  };
  gpu.Collective(nullptr);
  cudaEventRecord(event, side);
  EXPECT_EQ(sleeps, 0);
  gpu.TakeContextLock();
  cudaEventRecord(event, side);
  EXPECT_EQ(sleeps, 1);
}

}  // namespace
}  // namespace freestep
