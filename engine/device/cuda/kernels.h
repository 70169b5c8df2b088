// The kernels as the host launches them. Each takes its whole table as its argument, so that a
// launch needs no staging memory whose reuse would have to be ordered.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/device/ops.h"

namespace freestep::cuda {

enum class Kernel : uint8_t { kGather, kAdd };

constexpr int kThreads = 512;  // of a block
constexpr int kVectorsPerThread = 4;
// What a block writes in one turn.
constexpr int64_t kTileBytes = int64_t{16} * kThreads * kVectorsPerThread;

struct Entry {
  const std::byte* from;  // if null, kGather writes zeroes
  std::byte* to;
  int64_t bytes;       // of `to`, and never zero
  int32_t first_tile;  // the number of tiles in the entries before
  float scale;         // for kAdd
  DType dtype;         // of `from`, for kAdd
};

// A launch copies its whole argument, so most use a short table. CUDA allows 32,764 bytes.
constexpr int kShortTable = 96;
constexpr int kLongTable = 816;

template <int kCapacity>
struct Table {
  int32_t size;
  int32_t tiles;
  Entry entries[kCapacity];  // NOLINT(modernize-avoid-c-arrays): std::array has no device code
};

// For cudaLaunchKernel, with blocks of kThreads. Any number of blocks does the whole table.
template <Kernel kKernel, int kCapacity>
const void* KernelAddress();

}  // namespace freestep::cuda
