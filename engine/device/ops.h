// What streams do.
#pragma once

#include <cstddef>
#include <cstdint>

namespace freestep {

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16 };

constexpr int64_t SizeOf(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

struct CopyOp {
  const std::byte* from;
  std::byte* to;
  int64_t bytes;
};

// to[i] += float(from[i]) * scale
struct AddOp {
  const std::byte* from;
  DType dtype;
  float scale;
  float* to;
  int64_t count;
};

struct ZeroOp {
  std::byte* to;
  int64_t bytes;
};

}  // namespace freestep
