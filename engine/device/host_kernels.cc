#include "engine/device/host_kernels.h"

#include <algorithm>
#include <cstring>
#include <limits>

// Highway includes this file once more for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/device/host_kernels.cc"
#include "hwy/cache_control.h"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace freestep::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <class Tag>
HWY_INLINE auto LoadAsFloat(Tag tag, const float* from) {
  return hn::LoadU(tag, from);
}

template <class Tag>
HWY_INLINE auto LoadAsFloat(Tag tag, const hwy::bfloat16_t* from) {
  return hn::PromoteTo(tag, hn::LoadU(hn::Rebind<hwy::bfloat16_t, Tag>(), from));
}

template <class Tag>
HWY_INLINE auto LoadAsFloat(Tag tag, const hwy::float16_t* from) {
  const auto value = hn::PromoteTo(tag, hn::LoadU(hn::Rebind<hwy::float16_t, Tag>(), from));
  // Where Highway emulates the conversion, an infinity comes out as 65536, which would hide an
  // overflow from the loss scaler.
  const auto overflowed = hn::Gt(hn::Abs(value), hn::Set(tag, 65504.0F));
  const auto infinity = hn::Set(tag, std::numeric_limits<float>::infinity());
  return hn::IfThenElse(overflowed, hn::Mul(value, infinity), value);
}

constexpr int64_t kLineBytes = 64;
// A core with narrow vectors (Zen 3) reads memory faster along several strands than along one.
// One whose vectors span a cache line (Zen 5) is slower that way.
constexpr int64_t kBestStrands = HWY_MAX_BYTES < kLineBytes ? 4 : 1;

// Visits [0, count) in steps of `lanes`, up to the remainder whose start it returns. It takes a
// cache line from each strand in turn.
template <int64_t kStrands = kBestStrands, class Visit>
HWY_INLINE int64_t Interleave(int64_t count, int64_t line, int64_t lanes, Visit visit) {
  const int64_t length = count / (kStrands * line) * line;
  for (int64_t at = 0; at < length; at += line) {
    for (int64_t strand = 0; strand < kStrands; ++strand) {
      for (int64_t lane = 0; lane < line; lane += lanes) visit(strand * length + at + lane);
    }
  }
  return kStrands * length;
}

template <class Element>
void AddAll(const AddOp& op) {
  constexpr int64_t kLine = kLineBytes / sizeof(float);
  const auto add = [from = reinterpret_cast<const Element*>(op.from), to = op.to, scale = op.scale](
                       auto tag, int64_t at) HWY_ATTR {
    const auto value = LoadAsFloat(tag, from + at);
    hn::StoreU(hn::MulAdd(value, hn::Set(tag, scale), hn::LoadU(tag, to + at)), tag, to + at);
  };
  const hn::CappedTag<float, kLine> tag;
  const int64_t tail = Interleave(op.count, kLine, static_cast<int64_t>(hn::Lanes(tag)),
                                  [&](int64_t at) HWY_ATTR { add(tag, at); });
  for (int64_t at = tail; at < op.count; ++at) add(hn::CappedTag<float, 1>(), at);
}

void Add(const AddOp& op) {
  switch (op.dtype) {
    case DType::kFloat32:
      AddAll<float>(op);
      break;
    case DType::kBFloat16:
      AddAll<hwy::bfloat16_t>(op);
      break;
    case DType::kFloat16:
      AddAll<hwy::float16_t>(op);
      break;
  }
}

template <bool kBypassCache>
void CopyAll(const CopyOp& op) {
  const hn::CappedTag<uint8_t, kLineBytes> tag;
  const auto head =
      std::min(static_cast<int64_t>(-reinterpret_cast<uintptr_t>(op.to) % kLineBytes), op.bytes);
  std::memcpy(op.to, op.from, head);
  const auto* from = reinterpret_cast<const uint8_t*>(op.from) + head;
  auto* to = reinterpret_cast<uint8_t*>(op.to) + head;
  const auto copy = [=](int64_t at) HWY_ATTR {
    if constexpr (kBypassCache) {
      hn::Stream(hn::LoadU(tag, from + at), tag, to + at);
    } else {
      hn::Store(hn::LoadU(tag, from + at), tag, to + at);
    }
  };
  const int64_t rest = op.bytes - head;
  // Stores that bypass the cache are several times slower along more than one strand.
  constexpr int64_t kStrands = kBypassCache ? 1 : kBestStrands;
  const int64_t tail =
      Interleave<kStrands>(rest, kLineBytes, static_cast<int64_t>(hn::Lanes(tag)), copy);
  if constexpr (kBypassCache) hwy::FlushStream();
  std::memcpy(to + tail, from + tail, rest - tail);
}

void Copy(const CopyOp& op, bool bypass_cache) {
  if (bypass_cache) {
    CopyAll<true>(op);
  } else if constexpr (kBestStrands > 1) {
    CopyAll<false>(op);
  } else {
    std::memcpy(op.to, op.from, op.bytes);
  }
}

}  // namespace
}  // namespace freestep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace freestep {

HWY_EXPORT(Add);
HWY_EXPORT(Copy);

void CopyOnHost(const CopyOp& op, bool bypass_cache) {
  HWY_DYNAMIC_DISPATCH(Copy)(op, bypass_cache);
}

void AddOnHost(const AddOp& op) { HWY_DYNAMIC_DISPATCH(Add)(op); }

}  // namespace freestep
#endif
