// What each thread of a kernel does. It compiles for the host too, where the tests run it.
#pragma once

#include <cuda_fp16.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "engine/device/cuda/kernels.h"

#ifdef __CUDA_ARCH__
#define FREESTEP_BODY __host__ __device__ __forceinline__
#define FREESTEP_UNROLL _Pragma("unroll")
#else
#define FREESTEP_BODY __host__ __device__ inline
#define FREESTEP_UNROLL
#endif

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array has no device code
namespace freestep::cuda {

// One access of 8 or 16 bytes.
template <int kWords>
struct alignas(8 * kWords) Vector {
  uint64_t words[kWords];
};

// With kShifted, the vector starts `shift` bytes into `aligned`, and its successor is read too.
template <bool kShifted, int kWords>
FREESTEP_BODY Vector<kWords> Load(const Vector<kWords>* aligned, int shift) {
  Vector<kWords> low = aligned[0];
  if constexpr (kShifted) {
    const Vector<kWords> high = aligned[1];
    uint64_t next = high.words[0];
    if (kWords == 2 && shift >= 8) {
      low.words[0] = low.words[kWords - 1];
      low.words[kWords - 1] = next;
      next = high.words[kWords - 1];
    }
    const int bits = shift % 8 * 8;
    FREESTEP_UNROLL
    for (int at = kWords - 1; at >= 0; --at) {
      const uint64_t word = low.words[at];
      low.words[at] = (word >> bits) | (next << 1 << (63 - bits));
      next = word;
    }
  }
  return low;
}

// An element's operation: to = Apply(from, to, scale). The compiler drops a read that it ignores.
struct CopyByte {
  using From = uint8_t;
  using To = uint8_t;
  static constexpr bool kReadsSource = true;
  static FREESTEP_BODY To Apply(From from, To /*to*/, float /*scale*/) { return from; }
};

struct ZeroByte : CopyByte {
  static constexpr bool kReadsSource = false;
};

struct BFloat16 {
  uint16_t bits;
};

FREESTEP_BODY float ToFloat(float value) { return value; }

FREESTEP_BODY float ToFloat(__half_raw value) { return __half2float(value); }

FREESTEP_BODY float ToFloat(BFloat16 value) {
  const uint32_t bits = uint32_t{value.bits} << 16;
  float result = 0;
  memcpy(&result, &bits, sizeof result);
  return result;
}

template <class Element>
struct AddScaled {
  using From = Element;
  using To = float;
  static constexpr bool kReadsSource = true;
  static FREESTEP_BODY To Apply(From from, To to, float scale) {
    return fmaf(ToFloat(from), scale, to);
  }
};

// One entry, cut into a head and a tail of single elements, and a body of 16-byte vectors that
// starts on a cache line of the destination.
template <class Op>
class Run {
 public:
  FREESTEP_BODY explicit Run(const Entry& entry)
      : from_(reinterpret_cast<const From*>(entry.from)),
        to_(reinterpret_cast<To*>(entry.to)),
        count_(entry.bytes / kToBytes),
        scale_(entry.scale),
        head_(static_cast<int>(-reinterpret_cast<uintptr_t>(to_) % kLineBytes) / kToBytes) {
    const uintptr_t source = reinterpret_cast<uintptr_t>(from_) + head_ * sizeof(From);
    shift_ = Op::kReadsSource ? static_cast<int>(source % sizeof(Source)) : 0;
    // Shifted loads reach beyond the body at both ends, but must stay inside the entry.
    if (shift_ != 0) head_ += kLineBytes / kToBytes;
    const int64_t body = count_ - head_ - (shift_ != 0 ? kLanes : 0);
    vectors_ = body > 0 ? body / kLanes : 0;
  }

  FREESTEP_BODY void Tile(int64_t tile, int thread) const {
    if (tile == 0) {
      if (thread < head_) Element(thread);
      Element(head_ + vectors_ * kLanes + thread);
    }
    const int64_t first = tile * kThreads * kVectorsPerThread + thread;
    if (first >= vectors_) return;
    if (shift_ != 0) {
      Vectors<true>(first);
    } else {
      Vectors<false>(first);
    }
  }

 private:
  using From = typename Op::From;
  using To = typename Op::To;
  static constexpr int kLineBytes = 128;
  static constexpr int kToBytes = sizeof(To);
  static constexpr int kLanes = 16 / kToBytes;
  using Source = Vector<kLanes * sizeof(From) / 8>;
  using Target = Vector<2>;

  FREESTEP_BODY void Element(int64_t at) const {
    if (at < count_) to_[at] = Op::Apply(Op::kReadsSource ? from_[at] : From{}, to_[at], scale_);
  }

  FREESTEP_BODY Target Apply(const Source& source, Target target) const {
    if constexpr (kToBytes == 1) {
      return source;
    } else {
      From from[kLanes];
      To to[kLanes];
      memcpy(from, &source, sizeof from);
      memcpy(to, &target, sizeof to);
      FREESTEP_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) to[lane] = Op::Apply(from[lane], to[lane], scale_);
      memcpy(&target, to, sizeof to);
      return target;
    }
  }

  // All loads come before the first store, so that they cross a slow link together.
  template <bool kShifted>
  FREESTEP_BODY void Vectors(int64_t first) const {
    Target* to = reinterpret_cast<Target*>(to_ + head_) + first;
    const int64_t left = vectors_ - first;
    Source sources[kVectorsPerThread] = {};
    Target targets[kVectorsPerThread] = {};
    FREESTEP_UNROLL
    for (int64_t turn = 0; turn < kVectorsPerThread; ++turn) {
      // A turn past the end repeats the first load, which costs less than a branch between loads.
      const int64_t at = turn * kThreads < left ? turn * kThreads : 0;
      if constexpr (Op::kReadsSource) {
        const auto* start = reinterpret_cast<const std::byte*>(from_ + head_) - shift_;
        sources[turn] = Load<kShifted>(reinterpret_cast<const Source*>(start) + first + at, shift_);
      }
      targets[turn] = to[at];
    }
    FREESTEP_UNROLL
    for (int64_t turn = 0; turn < kVectorsPerThread; ++turn) {
      if (turn * kThreads < left) to[turn * kThreads] = Apply(sources[turn], targets[turn]);
    }
  }

  const From* from_;
  To* to_;
  int64_t count_;
  float scale_;
  int head_;
  int shift_;
  int64_t vectors_;
};

template <Kernel kKernel>
FREESTEP_BODY void RunTile(const Entry& entry, int64_t tile, int thread) {
  if constexpr (kKernel == Kernel::kGather) {
    if (entry.from == nullptr) return Run<ZeroByte>(entry).Tile(tile, thread);
    return Run<CopyByte>(entry).Tile(tile, thread);
  } else {
    switch (entry.dtype) {
      case DType::kFloat32:
        return Run<AddScaled<float>>(entry).Tile(tile, thread);
      case DType::kBFloat16:
        return Run<AddScaled<BFloat16>>(entry).Tile(tile, thread);
      case DType::kFloat16:
        return Run<AddScaled<__half_raw>>(entry).Tile(tile, thread);
    }
  }
}

// Blocks take the tiles of the table in turn.
template <Kernel kKernel, int kCapacity>
FREESTEP_BODY void RunThread(const Table<kCapacity>& table, int block, int blocks, int thread) {
  int index = 0;
  for (int64_t tile = block; tile < table.tiles; tile += blocks) {
    for (int end = table.size; index + 1 < end && table.entries[index + 1].first_tile <= tile;) {
      const int middle = (index + end) / 2;
      if (table.entries[middle].first_tile <= tile) {
        index = middle;
      } else {
        end = middle;
      }
    }
    const Entry& entry = table.entries[index];
    RunTile<kKernel>(entry, tile - entry.first_tile, thread);
  }
}

}  // namespace freestep::cuda
// NOLINTEND(modernize-avoid-c-arrays)
