#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "engine/device/device.h"
#include "engine/transport/peer_group.h"
#include "engine/transport/transport.h"

namespace freestep {

// Zeroed memory of one size on every rank. It may outlive all else, and ranks need not drop it
// together.
struct Parts {
  std::vector<Buffer> mapped;   // by rank, as this rank's streams address them
  std::byte* pinned = nullptr;  // the host's address of this rank's part, if it is pinned
};

// Makes memory that all ranks of a host reach. `group` and `device` outlive it.
class PeerMemory {
 public:
  PeerMemory(PeerGroup& group, Device& device);

  // Collective. If any rank lacks the memory or the access, all throw SharedError.
  Parts Share(int64_t bytes, Placement placement, const Purpose& purpose);

  // Collective. Device memory that the other ranks do not reach.
  Buffer Keep(int64_t bytes, const Purpose& purpose);

  // Device memory cannot be freed while another rank has it mapped. This frees what has had to wait
  // for that. Thread-safe.
  void FreeReturnedLoans();

 private:
  class Loans;

  Parts ShareOnHost(int64_t bytes, const Purpose& purpose);
  Parts ShareOnDevice(int64_t bytes, const Purpose& purpose);

  PeerGroup& group_;
  Accelerator* accelerator_;
  std::shared_ptr<Loans> loans_;
};

}  // namespace freestep
