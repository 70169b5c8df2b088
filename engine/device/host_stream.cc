#include "engine/device/host_stream.h"

#include <algorithm>
#include <cstring>

#include "engine/device/host_kernels.h"

namespace freestep {
namespace {

// So much would not stay in the cache anyway.
constexpr int64_t kStreamingBytes = int64_t{8} << 20;

class PastEvent : public Event {
 public:
  bool Done() override { return true; }
  void Wait() override {}
};

}  // namespace

template <class Op, class Kernel>
void HostStream::Launch(std::vector<Op> ops, Kernel kernel) {
  auto task = [ops = std::move(ops), kernel] { std::ranges::for_each(ops, kernel); };
  if (queue_) {
    queue_->Submit(std::move(task));
  } else {
    task();
  }
}

void HostStream::Copy(std::vector<CopyOp> ops) {
  int64_t bytes = 0;
  for (const CopyOp& op : ops) bytes += op.bytes;
  Launch(std::move(ops), [bytes](const CopyOp& op) { CopyOnHost(op, bytes >= kStreamingBytes); });
}

void HostStream::Add(std::vector<AddOp> ops) { Launch(std::move(ops), AddOnHost); }

void HostStream::Zero(std::vector<ZeroOp> ops) {
  Launch(std::move(ops), [](const ZeroOp& op) { std::memset(op.to, 0, op.bytes); });
}

std::shared_ptr<Event> HostStream::Record() {
  return queue_ ? WorkQueue::Record(queue_) : std::make_shared<PastEvent>();
}

void HostStream::WaitFor(std::shared_ptr<Event> event) {
  if (!queue_ || event->Done()) {
    event->Wait();
  } else {
    queue_->Submit([event = std::move(event)] { event->Wait(); });
  }
}

}  // namespace freestep
