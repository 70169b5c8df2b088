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

// Adds whole vectors from element `at` on, and returns where it stopped.
template <class Element, class Tag>
HWY_INLINE int64_t AddVectors(Tag tag, const AddOp& op, int64_t at) {
  const auto* from = reinterpret_cast<const Element*>(op.from);
  float* to = op.to;
  const auto lanes = static_cast<int64_t>(hn::Lanes(tag));
  const auto scale = hn::Set(tag, op.scale);
  for (const int64_t last = op.count - lanes; at <= last; at += lanes) {
    const auto sum = hn::MulAdd(LoadAsFloat(tag, from + at), scale, hn::LoadU(tag, to + at));
    hn::StoreU(sum, tag, to + at);
  }
  return at;
}

template <class Element>
void AddAll(const AddOp& op) {
  const int64_t tail = AddVectors<Element>(hn::ScalableTag<float>(), op, 0);
  AddVectors<Element>(hn::CappedTag<float, 1>(), op, tail);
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

void StreamingCopy(const CopyOp& op) {
  const hn::ScalableTag<uint8_t> tag;
  const auto* from = reinterpret_cast<const uint8_t*>(op.from);
  auto* to = reinterpret_cast<uint8_t*>(op.to);
  const auto lanes = static_cast<int64_t>(hn::Lanes(tag));
  auto at = std::min(static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % lanes), op.bytes);
  std::memcpy(to, from, at);
  for (const int64_t last = op.bytes - lanes; at <= last; at += lanes) {
    hn::Stream(hn::LoadU(tag, from + at), tag, to + at);
  }
  hwy::FlushStream();
  std::memcpy(to + at, from + at, op.bytes - at);
}

}  // namespace
}  // namespace freestep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace freestep {

HWY_EXPORT(Add);
HWY_EXPORT(StreamingCopy);

void StreamOnHost(const CopyOp& op) { HWY_DYNAMIC_DISPATCH(StreamingCopy)(op); }

void AddOnHost(const AddOp& op) { HWY_DYNAMIC_DISPATCH(Add)(op); }

}  // namespace freestep
#endif
