// The seam between the engine and the hardware, modelled on CUDA: work is queued on streams, runs
// at some later time, and is ordered across streams by events alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace freestep {

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16 };

constexpr int64_t SizeOf(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

struct CopyOp {
  const std::byte* from;
  std::byte* to;
  int64_t bytes;
};

// to[i] += float(from[i]) * scale
struct AddOp {
  const std::byte* from;
  DType dtype;
  float scale;
  float* to;
  int64_t count;
};

struct ZeroOp {
  std::byte* to;
  int64_t bytes;
};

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

// Runs its operations in order, each batch as one launch. No call blocks, except on a stream that
// is the calling thread itself. The caller keeps all memory valid until a later event is done.
class Stream {
 public:
  virtual ~Stream() = default;
  virtual void Copy(std::vector<CopyOp> ops) = 0;
  virtual void Add(std::vector<AddOp> ops) = 0;
  virtual void Zero(std::vector<ZeroOp> ops) = 0;
  virtual std::shared_ptr<Event> Record() = 0;
  // Later operations on this stream run after `event`.
  virtual void WaitFor(std::shared_ptr<Event> event) = 0;

  void Synchronize() { Record()->Wait(); }
};

// Device memory, which goes back to its allocator with the last copy, on any thread.
using Buffer = std::shared_ptr<std::byte>;

class Device {
 public:
  // Idle memory that is not worth the cost of giving back.
  static constexpr int64_t kSlackBytes = int64_t{32} << 20;

  virtual ~Device() = default;

  // The stream that the model computes on.
  virtual Stream& compute() = 0;
  virtual std::unique_ptr<Stream> NewStream() = 0;

  // Allocation and release are ordered on compute(): another stream waits for compute() before it
  // first touches a buffer, and compute() waits for that stream before the buffer is released.
  virtual Buffer Allocate(int64_t bytes) = 0;
  // Gives memory that is kept for reuse back to the system, all but `keep_bytes`.
  virtual void Trim(int64_t keep_bytes) = 0;
};

}  // namespace freestep
