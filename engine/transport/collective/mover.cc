#include "engine/transport/collective/mover.h"

#include <algorithm>
#include <array>
#include <utility>

namespace freestep::collective {
namespace {

constexpr int64_t kSumBytes = sizeof(float);

float* AsFloats(std::byte* data) { return reinterpret_cast<float*>(data); }

// Calls visit(window) for consecutive windows of up to `most` bytes.
template <class Visit>
void ForEachWindow(int64_t bytes, int64_t most, Visit visit) {
  for (int64_t done = 0; done < bytes; done += most) {
    visit(Range{done, std::min(most, bytes - done)});
  }
}

// True if `table` is all of one packed range of each owner, in order of rank.
bool IsRankMajor(std::span<const Segment> table, int64_t bytes, int world) {
  return std::ssize(table) == world && std::ranges::all_of(table, [bytes](const Segment& segment) {
           return segment.bytes == bytes && segment.local == segment.owner * bytes;
         });
}

}  // namespace

bool Mover::Wire::Suits(std::span<const Contribution> parts) const {
  return std::ranges::all_of(parts, [this](const Contribution& part) {
    return part.dtype == dtype && part.scale == scale;
  });
}

Mover::Mover(Device& device, Backend& backend, Launch launch, int rank, int world,
             int64_t buffer_bytes)
    : backend_(backend),
      launch_(std::move(launch)),
      rank_(rank),
      world_(world),
      slot_bytes_(Aligned(std::max<int64_t>(buffer_bytes / world, 1))),
      stream_(device.NewStream(Placement::kDevice)),
      outgoing_(device.Allocate(slot_bytes_ * world)),
      incoming_(device.Allocate(slot_bytes_ * world)) {}

void Mover::WarmUp() {
  stream_->Zero({{outgoing_.get(), slot_bytes_ * world_}});
  GatherInPlace(outgoing_.get(), slot_bytes_);
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    if (!backend_.SumFactor(dtype)) continue;
    launch_([&](Backend::Check check) {
      backend_.ReduceScatter(*stream_, outgoing_.get(), incoming_.get(),
                             slot_bytes_ / SizeOf(dtype), dtype, check);
    });
  }
}

void Mover::Gather(const std::byte* shards, const Packing& packing, std::span<const Segment> table,
                   std::byte* to, bool everyone) {
  const bool direct =
      everyone && !backend_.outlives_failure() && IsRankMajor(table, packing.bytes(), world_);
  std::byte* all = direct ? to : incoming_.get();
  ForEachWindow(packing.bytes(), direct ? packing.bytes() : slot_bytes_, [&](const Range& window) {
    const std::byte* own = PackShards(shards, packing, window, all + rank_ * window.bytes);
    launch_(
        [&](Backend::Check check) { backend_.AllGather(*stream_, own, all, window.bytes, check); });
    if (direct) return;
    std::vector<CopyOp> ops;
    for (const Segment& segment : table) {
      const int64_t packed = packing.Packed(segment.remote);
      const Range part = Clip(packed, segment.bytes, window);
      if (part.bytes == 0) continue;
      ops.push_back({all + segment.owner * window.bytes + part.offset - window.offset,
                     to + segment.local + part.offset - packed, part.bytes});
    }
    stream_->Copy(std::move(ops));
  });
}

// Returns where the window's bytes lie together: in the shards if they do there, or else at
// `place`.
const std::byte* Mover::PackShards(const std::byte* shards, const Packing& packing,
                                   const Range& window, std::byte* place) {
  std::vector<CopyOp> ops;
  packing.ForEachPiece(window, [&](int64_t remote, int64_t offset, int64_t bytes) {
    ops.push_back({shards + remote, place + offset, bytes});
  });
  if (ops.size() == 1) return ops[0].from;
  stream_->Copy(std::move(ops));
  return place;
}

void Mover::GatherInPlace(std::byte* all, int64_t bytes) {
  launch_([&](Backend::Check check) {
    backend_.AllGather(*stream_, all + rank_ * bytes, all, bytes, check);
  });
}

void Mover::Reduce(std::span<const Contribution> parts, Wire wire, const Packing& packing,
                   std::byte* sums) {
  const int64_t size = SizeOf(wire.dtype);
  const std::optional<float> factor = backend_.SumFactor(wire.dtype);
  ForEachWindow(packing.bytes(), slot_bytes_ / size * kSumBytes, [&](const Range& window) {
    const int64_t count = window.bytes / kSumBytes;
    const std::byte* all = PackGradients(parts, wire, packing, window);
    launch_([&](Backend::Check check) {
      if (factor) {
        return backend_.ReduceScatter(*stream_, all, incoming_.get(), count, wire.dtype, check);
      }
      const std::vector<int64_t> bytes(world_, count * size);
      backend_.AllToAll(*stream_, {const_cast<std::byte*>(all), bytes}, {incoming_.get(), bytes},
                        check);
    });
    for (int sender = 0; sender < (factor ? 1 : world_); ++sender) {
      const std::byte* terms = !factor && sender == rank_ ? all : incoming_.get();
      std::vector<AddOp> ops;
      packing.ForEachPiece(window, [&](int64_t remote, int64_t offset, int64_t bytes) {
        ops.push_back({terms + (sender * count + offset / kSumBytes) * size, wire.dtype,
                       wire.scale / factor.value_or(1), AsFloats(sums + remote),
                       bytes / kSumBytes});
      });
      stream_->Add(std::move(ops));
    }
  });
}

// Returns where every owner's part of the window lies, in order of rank.
const std::byte* Mover::PackGradients(std::span<const Contribution> parts, Wire wire,
                                      const Packing& packing, const Range& window) {
  const int64_t size = SizeOf(wire.dtype);
  const int64_t total = window.bytes / kSumBytes * size * world_;
  const bool as_they_are = wire.Suits(parts);
  std::vector<CopyOp> copies;
  std::vector<AddOp> conversions;
  for (const Contribution& part : parts) {
    const int64_t packed = packing.Packed(part.remote);
    const Range piece = Clip(packed, part.count * kSumBytes, window);
    if (piece.bytes == 0) continue;
    const int64_t count = piece.bytes / kSumBytes;
    const std::byte* from = part.from + (piece.offset - packed) / kSumBytes * SizeOf(part.dtype);
    const int64_t first = (part.owner * window.bytes + piece.offset - window.offset) / kSumBytes;
    std::byte* to = outgoing_.get() + first * size;
    if (as_they_are) {
      copies.push_back({from, to, count * size});
    } else {
      conversions.push_back({from, part.dtype, part.scale, AsFloats(to), count});
    }
  }
  std::ranges::sort(copies, {}, &CopyOp::to);
  std::vector<ZeroOp> gaps;
  std::byte* end = outgoing_.get();
  bool contiguous = true;
  for (const CopyOp& copy : copies) {
    if (copy.to > end) gaps.push_back({end, copy.to - end});
    contiguous &= copy.from == copies[0].from + (copy.to - copies[0].to);
    end = copy.to + copy.bytes;
  }
  if (end < outgoing_.get() + total) gaps.push_back({end, outgoing_.get() + total - end});
  if (gaps.empty() && contiguous && !backend_.outlives_failure()) return copies[0].from;
  stream_->Zero(std::move(gaps));
  stream_->Copy(std::move(copies));
  stream_->Add(std::move(conversions));
  return outgoing_.get();
}

void Mover::Redistribute(std::byte* sums, const Routes& routes, std::byte* to) {
  std::vector<AddOp> kept;
  for (const Segment& segment : routes.table) {
    if (segment.owner != rank_) continue;
    kept.push_back({sums + segment.remote, DType::kFloat32, 1, AsFloats(to + segment.local),
                    segment.bytes / kSumBytes});
  }
  stream_->Add(std::move(kept));
  ForEachWindow(routes.longest, slot_bytes_, [&](const Range& window) {
    std::vector<int64_t> sent(world_);
    std::vector<int64_t> received(world_);
    std::vector<std::byte*> arrivals(world_);
    std::vector<CopyOp> copies;
    std::byte* out = outgoing_.get();
    std::byte* in = incoming_.get();
    for (int peer = 0; peer < world_; ++peer) {
      if (peer == rank_) continue;
      routes.given[peer].ForEachPiece(window, [&](int64_t remote, int64_t offset, int64_t bytes) {
        copies.push_back({sums + remote, out + offset, bytes});
      });
      out += sent[peer] = Clip(0, routes.given[peer].bytes(), window).bytes;
      arrivals[peer] = in;
      in += received[peer] = Clip(0, routes.taken[peer].bytes(), window).bytes;
    }
    stream_->Copy(std::move(copies));
    launch_([&](Backend::Check check) {
      backend_.AllToAll(*stream_, {outgoing_.get(), sent}, {incoming_.get(), received}, check);
    });
    std::vector<AddOp> adds;
    for (const Segment& segment : routes.table) {
      if (segment.owner == rank_) continue;
      const int64_t packed = routes.taken[segment.owner].Packed(segment.remote);
      const Range part = Clip(packed, segment.bytes, window);
      if (part.bytes == 0) continue;
      adds.push_back({arrivals[segment.owner] + part.offset - window.offset, DType::kFloat32, 1,
                      AsFloats(to + segment.local + part.offset - packed), part.bytes / kSumBytes});
    }
    stream_->Add(std::move(adds));
  });
  std::vector<ZeroOp> zeroes;
  for (const Packing& given : routes.given) {
    given.ForEachPiece({0, given.bytes()}, [&](int64_t remote, int64_t /*offset*/, int64_t bytes) {
      zeroes.push_back({sums + remote, bytes});
    });
  }
  stream_->Zero(std::move(zeroes));
}

}  // namespace freestep::collective
