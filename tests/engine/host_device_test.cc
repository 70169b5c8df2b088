#include "engine/device/host_device.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <future>
#include <limits>
#include <thread>

#include "engine/error.h"

namespace freestep {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int kIdleMachine = 0;
constexpr int kBusyMachine = std::numeric_limits<int>::max();

TEST(HostDevice, AStreamRunsBehindTheEventThatItWaitsFor) {
  ThreadScheduler scheduler(kBusyMachine);
  HostDevice device(scheduler);
  const auto first = device.NewStream(Placement::kHost);
  const auto second = device.NewStream(Placement::kHost);
  std::array<std::byte, 3> cells{std::byte{7}};
  first->Copy({{cells.data(), &cells[1], 1}});
  second->WaitFor(first->Record());
  second->Copy({{&cells[1], &cells[2], 1}});
  EXPECT_FALSE(second->Record()->Done());
  device.compute().WaitFor(second->Record());
  EXPECT_EQ(cells[2], std::byte{7});
}

TEST(HostDevice, WithACoreToSpareWorkRunsWithoutBeingWaitedFor) {
  ThreadScheduler scheduler(kIdleMachine);
  std::promise<std::thread::id> runner;
  const auto queue = scheduler.NewQueue();
  queue->Submit([&] { runner.set_value(std::this_thread::get_id()); });
  EXPECT_NE(runner.get_future().get(), std::this_thread::get_id());
}

TEST(HostDevice, AFailedTaskStopsTheQueueAndReachesEveryWaiter) {
  ThreadScheduler scheduler(kIdleMachine);
  const auto queue = scheduler.NewQueue();
  queue->Submit([] { throw Error("broken"); });
  queue->Submit([] { FAIL(); });
  for (int waiter = 0; waiter < 2; ++waiter) {
    EXPECT_THAT([&] { WorkQueue::Record(queue)->Wait(); },
                ThrowsMessage<Error>(HasSubstr("broken")));
  }
}

TEST(HostDevice, ReusesABufferOnlyOnceItsLastCopyIsGone) {
  ThreadScheduler scheduler(kBusyMachine);
  HostDevice device(scheduler);
  Buffer buffer = device.Allocate(5000);
  *buffer = std::byte{7};
  const Buffer other = device.Allocate(5000);
  EXPECT_NE(other, buffer);
  buffer = nullptr;
  EXPECT_EQ(*device.Allocate(5000), std::byte{7});
  device.Trim(0);
  EXPECT_EQ(*device.Allocate(5000), std::byte{0});
}

TEST(HostDevice, AnImpossibleAllocationNamesItsSize) {
  ThreadScheduler scheduler(kBusyMachine);
  HostDevice device(scheduler);
  EXPECT_THAT([&] { device.Allocate(int64_t{1} << 60); },
              ThrowsMessage<Error>(HasSubstr("1152921504606846976 bytes")));
}

}  // namespace
}  // namespace freestep
