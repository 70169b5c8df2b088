#pragma once

#include <cstdint>
#include <memory>

#include "engine/device/device.h"
#include "engine/device/host_stream.h"
#include "engine/device/scheduler.h"

namespace freestep {

// The CPU as a device. The model computes on the calling thread, and every other stream is
// asynchronous. Released buffers are reused, since fresh pages cost more than the copy into them.
// `scheduler` outlives the device; buffers may outlive both.
class HostDevice : public Device {
 public:
  explicit HostDevice(Scheduler& scheduler);

  Stream& compute() override { return compute_; }
  std::unique_ptr<Stream> NewStream(Placement far_end) override;
  Buffer Allocate(int64_t bytes) override;
  void Trim(int64_t keep_bytes) override;

 private:
  class Pool;

  Scheduler& scheduler_;
  HostStream compute_;
  std::shared_ptr<Pool> pool_;
};

}  // namespace freestep
