// The kernels and CUDA's rules, on whichever runtime this is linked with: the real one or the fake.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "engine/device/cuda/cuda_device.h"
#include "engine/device/cuda/kernels.h"
#include "engine/device/cuda/standalone.h"
#include "engine/device/host_kernels.h"
#include "engine/device/shared_memory.h"

namespace freestep {
namespace {

using Bytes = std::vector<std::byte>;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// Around the lengths at which a head, a body, a tail or another tile appears.
const std::vector<int64_t> kLengths{0,   1,   3,   4,   15,   16,   17,   33,     63,     127,
                                    128, 161, 272, 289, 8191, 8192, 8260, 32'768, 33'025, 70'001};

// Where the kernels run: on all of the GPU, or on the few blocks of a stream for transfers.
enum class Width : uint8_t { kFull, kToPeers, kToHost };

class Gpu : public ::testing::Test {
 protected:
  // Of exactly this size, so that a memory checker sees an access that is one byte too far.
  Buffer Upload(const Bytes& bytes) {
    Buffer buffer = device.Allocate(std::ssize(bytes));
    device.compute().Copy({{bytes.data(), buffer.get(), std::ssize(bytes)}});
    device.compute().Synchronize();
    return buffer;
  }

  Bytes Download(const Buffer& buffer, size_t size) {
    Bytes bytes(size);
    device.compute().Copy({{buffer.get(), bytes.data(), std::ssize(bytes)}});
    device.compute().Synchronize();
    return bytes;
  }

  // Small integers in every type, whose halves and sums are exact.
  Bytes Numbers(DType dtype, int64_t count) {
    constexpr std::array<uint16_t, 4> kHalves{0x3c00, 0xc000, 0x4200, 0x4580};
    Bytes bytes(count * SizeOf(dtype));
    for (int64_t at = 0; at < count; ++at) {
      const auto value = static_cast<float>(random() % 200) - 100;
      const auto bfloat = static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16);
      const uint16_t narrow = dtype == DType::kFloat16 ? kHalves[random() % 4] : bfloat;
      const void* from = dtype == DType::kFloat32 ? static_cast<const void*>(&value) : &narrow;
      std::memcpy(&bytes[at * SizeOf(dtype)], from, SizeOf(dtype));
    }
    return bytes;
  }

  Bytes Noise(int64_t count) {
    Bytes bytes(count);
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
    return bytes;
  }

  cuda::CudaDevice device{std::make_shared<cuda::Standalone>(0)};
  std::minstd_rand random{1};
};

class Kernels : public Gpu, public ::testing::WithParamInterface<Width> {
 protected:
  Stream& stream() { return GetParam() == Width::kFull ? device.compute() : *narrow; }

  std::unique_ptr<Stream> narrow =
      device.NewStream(GetParam() == Width::kToHost ? Placement::kHost : Placement::kDevice);
};

float* Floats(std::byte* data) { return reinterpret_cast<float*>(data); }

TEST_P(Kernels, GatherCopiesExactlyEachSegmentAtEveryMisalignment) {
  for (int shift = 0; shift < 16; ++shift) {
    std::vector<Buffer> sources;
    std::vector<CopyOp> ops;
    Bytes expected =
        Noise(std::reduce(kLengths.begin(), kLengths.end()) + 3 * std::ssize(kLengths));
    const Buffer to = Upload(expected);
    int64_t at = 0;
    for (const int64_t length : kLengths) {
      const Bytes source = Noise(shift + length);
      sources.push_back(Upload(source));
      ops.push_back({sources.back().get() + shift, to.get() + at, length});
      std::copy_n(source.begin() + shift, length, expected.begin() + at);
      at += length + static_cast<int64_t>(random() % 4);
    }
    stream().Copy(ops);
    stream().Synchronize();
    ASSERT_TRUE(Download(to, expected.size()) == expected) << "shift " << shift;
  }
}

TEST_P(Kernels, AddScalesAndConvertsEachSegmentAtEveryMisalignment) {
  for (int shift = 0; shift < 4; ++shift) {
    std::vector<Buffer> sources;
    std::vector<AddOp> ops;
    Bytes expected =
        Numbers(DType::kFloat32, 3 * (std::reduce(kLengths.begin(), kLengths.end()) + 60));
    const Buffer to = Upload(expected);
    int64_t at = 0;
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
      for (const int64_t length : kLengths) {
        const Bytes source = Numbers(dtype, shift + length);
        const int64_t skipped = shift * SizeOf(dtype);
        const float scale = length % 2 == 0 ? 0.5 : -3;
        sources.push_back(Upload(source));
        ops.push_back(
            {sources.back().get() + skipped, dtype, scale, Floats(to.get()) + at, length});
        AddOnHost({source.data() + skipped, dtype, scale, Floats(expected.data()) + at, length});
        at += length + static_cast<int64_t>(random() % 4);
      }
    }
    stream().Add(ops);
    stream().Synchronize();
    ASSERT_TRUE(Download(to, expected.size()) == expected) << "shift " << shift;
  }
}

TEST_P(Kernels, TablesOfEverySizeAreZeroedWhole) {
  for (const int64_t count :
       {1, cuda::kShortTable, cuda::kShortTable + 1, cuda::kLongTable, 2 * cuda::kLongTable + 1}) {
    Bytes expected = Noise(count * 301);
    const Buffer to = Upload(expected);
    std::vector<ZeroOp> ops;
    for (int64_t index = 0; index < count; ++index) {
      ops.push_back({to.get() + index * 301, 300 - index % 300});
      std::fill_n(expected.begin() + index * 301, ops.back().bytes, std::byte{0});
    }
    stream().Zero(ops);
    stream().Synchronize();
    ASSERT_TRUE(Download(to, expected.size()) == expected) << count << " entries";
  }
}

INSTANTIATE_TEST_SUITE_P(Widths, Kernels,
                         ::testing::Values(Width::kFull, Width::kToPeers, Width::kToHost));

TEST_F(Gpu, EverySixteenBitValueIsConvertedAsOnTheHost) {
  constexpr int64_t kCount = 1 << 16;
  Bytes all(2 * kCount);
  auto* values = reinterpret_cast<uint16_t*>(all.data());
  std::iota(values, values + kCount, 0);
  const Buffer from = Upload(all);
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    Bytes expected(4 * kCount);
    const Buffer to = Upload(expected);
    device.compute().Add({{from.get(), dtype, 1, Floats(to.get()), kCount}});
    AddOnHost({all.data(), dtype, 1, Floats(expected.data()), kCount});
    Bytes actual = Download(to, expected.size());
    for (int64_t at = 0; at < kCount; ++at) {
      const float wanted = Floats(expected.data())[at];
      const float got = Floats(actual.data())[at];
      ASSERT_TRUE(std::isfinite(wanted) ? got == wanted : !std::isfinite(got)) << at;
    }
  }
}

TEST_F(Gpu, KernelsAndCopiesReachPinnedSharedMemory) {
  constexpr int64_t kCount = 20'001;
  const std::shared_ptr<SharedMemory> file = SharedMemory::Create(4 * kCount);
  file->Commit();
  const Buffer pinned = device.Pin({file, file->data()}, 4 * kCount);
  const Bytes numbers = Numbers(DType::kFloat32, kCount);
  const Buffer from = Upload(numbers);
  device.compute().Add({{from.get(), DType::kFloat32, 1, Floats(pinned.get()), kCount}});
  EXPECT_TRUE(Download(pinned, numbers.size()) == numbers);
  EXPECT_TRUE(std::equal(numbers.begin(), numbers.end(), file->data()));

  // A kernel must not see what an earlier one read there.
  const Bytes noise = Noise(4 * kCount);
  std::ranges::copy(noise, file->data());
  device.compute().Copy(
      {{pinned.get(), from.get(), 6}, {pinned.get() + 6, from.get() + 6, 4 * kCount - 6}});
  EXPECT_TRUE(Download(from, noise.size()) == noise);
}

// The fake takes this for granted.
TEST_F(Gpu, AnEventOrdersTwoStreamsEvenIfItIsDestroyedAtOnce) {
  constexpr int64_t kCount = 100'000;
  constexpr int kAdds = 20;
  const Bytes numbers = Numbers(DType::kFloat32, kCount);
  const Buffer from = Upload(numbers);
  const Buffer sums = device.AllocateApart(4 * kCount);
  const auto slow = device.NewStream(Placement::kHost);
  for (int add = 0; add < kAdds; ++add) {
    slow->Add({{from.get(), DType::kFloat32, 1, Floats(sums.get()), kCount}});
  }
  device.compute().WaitFor(slow->Record());
  Bytes expected(4 * kCount);
  AddOnHost({numbers.data(), DType::kFloat32, kAdds, Floats(expected.data()), kCount});
  EXPECT_TRUE(Download(sums, expected.size()) == expected);
}

TEST_F(Gpu, TooLittleMemoryIsAnErrorWithTheSizesAndLeavesTheGpuUsable) {
  EXPECT_THAT(
      [&] { device.AllocateApart(int64_t{1} << 40); },
      ThrowsMessage<Error>(AllOf(HasSubstr("1048576 MiB on GPU 0"), HasSubstr("MiB free"))));
  EXPECT_TRUE(Download(device.AllocateApart(100), 100) == Bytes(100));
}

}  // namespace
}  // namespace freestep
