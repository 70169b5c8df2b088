#include "engine/device/host_memory.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

namespace freestep {
namespace {

namespace fs = std::filesystem;

class HostMemory : public ::testing::Test {
 protected:
  void SetUp() override { Write("proc/meminfo", "MemTotal: 900 kB\nMemAvailable:   100 kB\n"); }
  void TearDown() override { fs::remove_all(root); }

  void Write(const std::string& path, const std::string& text) const {
    fs::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  }

  const fs::path root = fs::path(::testing::TempDir()) / ("host" + std::to_string(getpid()));
};

TEST_F(HostMemory, WithoutALimitIsWhatTheKernelSays) {
  Write("proc/self/cgroup", "0::/job\n");
  Write("sys/fs/cgroup/job/memory.max", "max\n");
  EXPECT_EQ(AvailableHostBytes(root), 102'400);
  EXPECT_GT(AvailableHostBytes(), 0);
}

TEST_F(HostMemory, TheTightestGroupCountsAndCachedFilesDoNot) {
  Write("proc/self/cgroup", "0::/job/step\n");
  Write("sys/fs/cgroup/job/step/memory.max", "90000\n");
  Write("sys/fs/cgroup/job/memory.max", "50000\n");
  Write("sys/fs/cgroup/job/memory.current", "45000\n");
  Write("sys/fs/cgroup/job/memory.stat", "anon 5\ninactive_file 20000\nactive_file 1000\n");
  EXPECT_EQ(AvailableHostBytes(root), 26'000);
}

TEST_F(HostMemory, AContainerOnTheFirstVersionOfControlGroups) {
  Write("proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n");
  Write("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
  Write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
  EXPECT_EQ(AvailableHostBytes(root), 4500);
}

}  // namespace
}  // namespace freestep
