#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "engine/device/device.h"
#include "engine/transport/collective/backend.h"
#include "engine/transport/collective/packing.h"
#include "engine/transport/transport.h"

namespace freestep::collective {

// Carries out transfers that all ranks have agreed on, on one stream: packs, calls the back end,
// and unpacks. What does not fit in its two buffers goes in pieces, so serving needs no other
// memory.
class Mover {
 public:
  // Runs one call of the back end.
  using Launch = std::function<void(absl::FunctionRef<void(Backend::Check)>)>;

  // How a bucket travels. Gradients that are not all like this are converted, which takes fp32.
  struct Wire {
    DType dtype = DType::kFloat32;
    float scale = 1;

    bool Suits(std::span<const Contribution> parts) const;
  };

  // Which sums go from which owner to which rank.
  struct Routes {
    std::vector<Packing> given;  // by rank, from this one's sums
    std::vector<Packing> taken;  // by owner
    std::vector<Segment> table;  // of what is taken
    int64_t longest = 0;         // of all that are between two ranks
  };

  // `device` and `backend` outlive it.
  Mover(Device& device, Backend& backend, Launch launch, int rank, int world, int64_t buffer_bytes);

  Stream& stream() { return *stream_; }

  // Makes the first call of each kind, which may connect ranks, allocate and load kernels.
  void WarmUp();

  // A rank that only serves has no `table`. With `everyone`, none does.
  void Gather(const std::byte* shards, const Packing& packing, std::span<const Segment> table,
              std::byte* to, bool everyone);
  // Each rank has its own `bytes` of `all`.
  void GatherInPlace(std::byte* all, int64_t bytes);
  // What `parts` do not cover counts as zero.
  void Reduce(std::span<const Contribution> parts, Wire wire, const Packing& packing,
              std::byte* sums);
  // Adds what this rank takes to `to`, and zeroes what it gives.
  void Redistribute(std::byte* sums, const Routes& routes, std::byte* to);

 private:
  const std::byte* PackShards(const std::byte* shards, const Packing& packing, const Range& window,
                              std::byte* place);
  const std::byte* PackGradients(std::span<const Contribution> parts, Wire wire,
                                 const Packing& packing, const Range& window);

  Backend& backend_;
  Launch launch_;
  int rank_;
  int world_;
  int64_t slot_bytes_;  // each rank's share of a buffer
  std::unique_ptr<Stream> stream_;
  Buffer outgoing_;
  Buffer incoming_;
};

}  // namespace freestep::collective
