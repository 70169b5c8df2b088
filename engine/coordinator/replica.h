#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "engine/device/device.h"
#include "engine/transport/transport.h"

namespace freestep {

// ZeRO-2's weights: a flat buffer that every rank has whole, and of which it updates one range.
class Replica {
 public:
  // Collective. The buffer is one range of `range_bytes` for each rank. `transport` outlives this.
  Replica(int64_t range_bytes, const std::string& name, Transport& transport);

  // This rank's buffer. The memory lives as long as the result.
  Buffer buffer() const { return {region_, region_->local()}; }

  // Collective. Gives every rank the range that each of the others has written.
  void Publish();

 private:
  Transport& transport_;
  Purpose purpose_;
  std::shared_ptr<Region> region_;
  std::vector<Extent> ranges_;  // by owner
};

}  // namespace freestep
