#include "engine/device/host_kernels.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <string>
#include <vector>

#include "hwy/targets.h"

namespace freestep {
namespace {

float FromHalf(uint16_t bits) {
  const int exponent = (bits >> 10) & 31;
  const auto fraction = static_cast<float>(bits & 1023);
  float magnitude = std::ldexp(exponent == 0 ? 2 * fraction : 1024 + fraction, exponent - 25);
  if (exponent == 31) magnitude = std::numeric_limits<float>::infinity();
  return (bits >> 15) != 0 ? -magnitude : magnitude;
}

float FromBFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

template <class Element>
const std::byte* Bytes(const Element* data) {
  return reinterpret_cast<const std::byte*>(data);
}

// Runs once for each instruction set that this processor has.
class HostKernels : public ::testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_P(HostKernels, ConvertsEverySixteenBitValue) {
  std::vector<uint16_t> all(1 << 16);
  std::ranges::iota(all, 0);
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    std::vector<float> sums(all.size());
    AddOnHost({Bytes(all.data()), dtype, 1, sums.data(), std::ssize(all)});
    for (const uint16_t bits : all) {
      const float expected = dtype == DType::kFloat16 ? FromHalf(bits) : FromBFloat(bits);
      if (std::isfinite(expected)) {
        ASSERT_EQ(sums[bits], expected) << bits;
      } else {
        ASSERT_FALSE(std::isfinite(sums[bits])) << bits;
      }
    }
  }
}

template <class Element>
void CheckEveryLengthAndOffset(DType dtype, Element three) {
  for (int count = 0; count < 200; ++count) {
    for (int offset = 0; offset < 3; ++offset) {
      const std::vector<Element> from(offset + count, three);
      std::vector<float> sums(1 + count + 20, 10);
      AddOnHost({Bytes(from.data() + offset), dtype, 0.5, sums.data() + 1, count});
      std::vector<float> expected(sums.size(), 10);
      std::fill_n(expected.begin() + 1, count, 11.5);
      ASSERT_EQ(sums, expected) << count;
    }
  }
}

TEST_P(HostKernels, ScalesAndAddsExactlyTheGivenRange) {
  CheckEveryLengthAndOffset<float>(DType::kFloat32, 3);
  CheckEveryLengthAndOffset<uint16_t>(DType::kBFloat16, 0x4040);
  CheckEveryLengthAndOffset<uint16_t>(DType::kFloat16, 0x4200);
}

TEST_P(HostKernels, CopiesExactlyTheGivenRange) {
  std::string from(900, 0);
  std::ranges::generate(from, [at = 0]() mutable { return static_cast<char>(1 + at++ % 113); });
  for (int bytes = 0; bytes < 800; ++bytes) {
    for (int target = 0; target < 64; ++target) {
      const int source = (bytes + target) % 7;
      std::string expected(from.size(), 0);
      expected.replace(target, bytes, from, source, bytes);
      for (const bool bypass_cache : {false, true}) {
        std::string to(from.size(), 0);
        CopyOnHost({Bytes(&from[source]), reinterpret_cast<std::byte*>(&to[target]), bytes},
                   bypass_cache);
        ASSERT_EQ(to, expected) << bytes << " at " << target;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, HostKernels,
                         ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

}  // namespace
}  // namespace freestep
