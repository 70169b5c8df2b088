// The seam between the engine and the hardware, modelled on CUDA: work is queued on streams, runs
// at some later time, and is ordered across streams by events alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "engine/device/ops.h"

namespace freestep {

// Where memory lies. On the CPU, all of it is the host's.
enum class Placement : uint8_t { kDevice, kHost };

// A point in a stream. Thread-safe. Wait throws if earlier work on that stream has failed.
class Event {
 public:
  virtual ~Event() = default;
  virtual bool Done() = 0;
  // Blocks the calling thread.
  virtual void Wait() = 0;
  // For destructors, which need only that the work has stopped.
  void Finish() noexcept {
    try {
      Wait();
    } catch (...) {  // NOLINT(bugprone-empty-catch)
    }
  }
};

// Runs its batches in order, each as one launch: no operation may write what another of its batch
// touches. No call blocks, except on a stream that is the calling thread itself. The caller keeps
// all memory valid until a later event is done.
class Stream {
 public:
  virtual ~Stream() = default;
  // A batch of one needs no kernel, and either of its ends may be the caller's ordinary memory.
  virtual void Copy(std::vector<CopyOp> ops) = 0;
  virtual void Add(std::vector<AddOp> ops) = 0;
  virtual void Zero(std::vector<ZeroOp> ops) = 0;
  virtual std::shared_ptr<Event> Record() = 0;
  // Later operations on this stream run after `event`, which is from a stream of the same device.
  virtual void WaitFor(std::shared_ptr<Event> event) = 0;

  void Synchronize() { Record()->Wait(); }
};

// Device memory, which goes back to its allocator with the last copy, on any thread.
using Buffer = std::shared_ptr<std::byte>;

class Accelerator;

class Device {
 public:
  // Idle memory that is not worth the cost of giving back.
  static constexpr int64_t kSlackBytes = int64_t{32} << 20;

  virtual ~Device() = default;

  // Null for the CPU.
  virtual Accelerator* accelerator() { return nullptr; }

  // The stream that the model computes on. If the model has changed streams, this call orders the
  // new one behind the old.
  virtual Stream& compute() = 0;
  // A stream for transfers to or from other ranks' memory, which leaves room for the model's work.
  virtual std::unique_ptr<Stream> NewStream(Placement far_end) = 0;

  // The bytes of gradients that may be on their way, so that the host can keep ahead of compute().
  virtual int64_t backlog_bytes() const { return 0; }

  // Runs `work` as a range that profilers show. `bytes` are what this rank asks to transfer in it.
  virtual void Trace(const std::string& /*label*/, int64_t /*bytes*/,
                     absl::FunctionRef<void()> work) {
    work();
  }

  // Allocation and release are ordered on compute(): another stream waits for compute() before it
  // first touches a buffer, and compute() waits for that stream before the buffer is released.
  virtual Buffer Allocate(int64_t bytes) = 0;
  // Gives memory that is kept for reuse back to the system, all but `keep_bytes`.
  virtual void Trim(int64_t keep_bytes) = 0;
};

}  // namespace freestep
