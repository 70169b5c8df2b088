#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "engine/transport/collective/mover.h"
#include "engine/transport/transport.h"

namespace freestep::collective {

// This rank's part of a region, with all that it needs to serve any transfer of it.
struct Store {
  static Store ForShards(const ShardSpec& spec, Device& device);
  // `tables` has every rank's encoded SumSpec::collect.
  static Store ForSums(const SumSpec& spec, const std::vector<std::string>& tables, int rank,
                       Device& device);
  static std::string EncodeTable(const std::vector<Segment>& table);

  // As in Transport, once all ranks are at the fence.
  void Collect(Mover& mover, std::byte* to) const;

  Buffer memory;
  std::byte* pinned = nullptr;    // the host's address of it, if it is offloaded
  std::vector<Packing> packings;  // by index in the catalog

  // For sums alone.
  Mover::Routes routes = {};
  // Of one owner's local sums, or zero. This rank's own total lies behind those of all owners.
  int64_t local_bytes = 0;
  bool fp32_only = false;
};

}  // namespace freestep::collective
