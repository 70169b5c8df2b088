#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "engine/device/device.h"
#include "engine/device/host_buffer.h"
#include "engine/gradients/bucketer.h"
#include "engine/gradients/sum_plan.h"
#include "engine/transport/transport.h"

namespace freestep {

// The whole, contiguous gradient of one parameter, as the compute stream will leave it.
struct Gradient {
  ParamId param = 0;
  // Kept until it has been added, and then released by a call on Gradients, never in the
  // background.
  std::shared_ptr<const std::byte> data;
  DType dtype = DType::kFloat32;
  float scale = 1;
};

// One model's gradient sums on one rank. Between two steps, each rank adds whichever gradients it
// has, in any order and any number of times. Not thread-safe.
class Gradients {
 public:
  // Collective. `device` and `transport` outlive the result.
  static std::unique_ptr<Gradients> Create(std::shared_ptr<const Layout> layout, SumPlan plan,
                                           int64_t bucket_numel, const std::string& name,
                                           Device& device, Transport& transport);

  Gradients(const Gradients&) = delete;
  Gradients& operator=(const Gradients&) = delete;
  ~Gradients();

  // Blocks only while more than one bucket, and more than the device's backlog, is on its way.
  void Add(Gradient gradient);
  // Sends the open buckets. An empty backward calls it too.
  void EndBackward();

  // This rank's partition, with all that any rank has added. The caller may change it. Under
  // SumPlan::offload it is at the host's address.
  // Collective, except when it is called again with no backward in between.
  Buffer Settle();
  int64_t partition_numel() const { return plan_.partition_numel; }

  // Collective. Starts the next step's sums from zero.
  void Clear();
  // Clear, if there has been a backward since the last one.
  void Discard();

 private:
  enum class State : uint8_t { kClear, kAdding, kSettled };

  struct Bucket {
    std::vector<Gradient> gradients;
    int64_t bytes = 0;
    std::shared_ptr<Event> added;
  };

  Gradients(std::shared_ptr<const Layout> layout, SumPlan plan, int64_t bucket_numel,
            Device& device, Transport& transport);

  void Send(const std::vector<BucketId>& buckets);
  void SendOne(BucketId id);
  void AddLocally(const std::vector<Contribution>& parts);
  void Retire(bool all);
  bool in_place() const {
    return plan_.in_place && (plan_.offload || sums_->offloaded() == nullptr);
  }
  void Collect(const Purpose& purpose);
  Buffer Settle(const std::string& reason);

  std::shared_ptr<const Layout> layout_;
  SumPlan plan_;
  Device& device_;
  Transport& transport_;
  std::string name_;
  std::shared_ptr<Region> sums_;
  Bucketer bucketer_;
  std::vector<Bucket> open_;  // by bucket
  std::deque<Bucket> pending_;
  int64_t pending_bytes_ = 0;
  State state_ = State::kClear;
  Buffer partition_;             // from Settle to Clear
  HostBuffer pinned_partition_;  // kept, since pinning is slow
};

}  // namespace freestep
