#pragma once

#include <cstddef>
#include <cstdint>

namespace freestep {

// All ones is a NaN in every floating-point type.
constexpr std::byte kPoison{0xff};

// The memory that a simulated kernel touches.
struct Access {
  const std::byte* data = nullptr;
  int64_t bytes = 0;
  bool writes = false;
};

inline Access Reads(const std::byte* data, int64_t bytes) { return {data, bytes, false}; }
inline Access Writes(const std::byte* data, int64_t bytes) { return {data, bytes, true}; }

}  // namespace freestep
