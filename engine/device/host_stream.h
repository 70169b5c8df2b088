#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "engine/device/device.h"
#include "engine/device/work_queue.h"

namespace freestep {

// A stream of operations on host memory.
class HostStream : public Stream {
 public:
  // The stream that is the calling thread: each operation has run when its call returns.
  HostStream() = default;
  // An asynchronous stream.
  explicit HostStream(std::shared_ptr<WorkQueue> queue) : queue_(std::move(queue)) {}

  void Copy(std::vector<CopyOp> ops) override;
  void Add(std::vector<AddOp> ops) override;
  void Zero(std::vector<ZeroOp> ops) override;
  std::shared_ptr<Event> Record() override;
  void WaitFor(std::shared_ptr<Event> event) override;

 private:
  template <class Op, class Kernel>
  void Launch(std::vector<Op> ops, Kernel kernel);

  std::shared_ptr<WorkQueue> queue_;
};

}  // namespace freestep
