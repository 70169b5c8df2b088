// A machine with fake GPUs, behind CUDA's own C interface (fake_runtime.cc). It is as hostile as
// CUDA's rules allow: work runs only when something waits for it, all memory starts as poison, and
// two accesses that no event or host wait orders are a fault, whichever happened to run first.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "engine/device/device.h"
#include "engine/device/shared_memory.h"
#include "tests/engine/access.h"

namespace freestep::fake {

enum class PeerAccess : uint8_t {
  kWorks,
  kRefused,
  kRefusedAndHidden,  // and each process sees only its own GPU
  kGarbled,           // granted, but what is mapped is other memory
};

struct Hardware {
  PeerAccess peer_access = PeerAccess::kWorks;
  int64_t gpu_bytes = int64_t{80} << 30;
  int64_t lockable_bytes = std::numeric_limits<int64_t>::max();
  bool one_queue = false;  // a process's work runs in the order of its launch, whatever the stream
  std::string name = "Fake GPU";
  int driver = CUDART_VERSION;
};

// For each stream of a process, how many of its operations are known to come before.
using Clock = std::map<int, int64_t>;

class Gpu;

// What the GPUs share. Only one thread runs in it at a time.
struct Machine {
  struct Use {
    const Gpu* gpu;
    int stream;
    int64_t position;
    int64_t begin;
    int64_t end;
    bool writes;
  };

  Hardware hardware;
  std::function<void(const std::string&)> fault;
  std::deque<Gpu> gpus;
  std::map<uint64_t, std::vector<Use>> uses;  // by memory; those that no host has seen finish
  std::map<uint64_t, int> imports;            // by memory
  std::atomic<uint32_t> collectives = 0;      // that all GPUs have launched
  bool network_down = false;
};

// One process and its GPU.
class Gpu {
 public:
  struct Stream;
  struct Event;

  struct Counts {
    int64_t launches = 0;
    int64_t copies = 0;
    int64_t host_waits = 0;  // calls that can block until the GPU has done something
  };

  // The GPU of this thread, or else that of the whole process.
  static Gpu& Current();
  static thread_local Gpu* of_thread;
  static Gpu* of_process;

  Gpu(Machine& machine, int index);
  ~Gpu();

  // Called at the start of each CUDA call; and to wait until `word` no longer holds `seen`.
  std::function<void()> on_call = [] {};
  std::function<void(const std::atomic<uint32_t>& word, uint32_t seen)> sleep;

  // Holds the GPU for one CUDA call, which is a fault unless the thread has made it current.
  std::unique_lock<std::recursive_mutex> Enter();
  static thread_local int made_current;

  Machine& machine() const { return machine_; }
  int index() const { return index_; }
  const Counts& counts() const { return counts_; }
  int64_t allocated_bytes() const { return allocated_bytes_; }
  void Fault(const std::string& text) const;

  Stream* NewStream();
  void Launch(cudaStream_t stream, const void* kernel, const std::vector<Access>& accesses,
              std::function<void()> run);
  void Copy(cudaStream_t stream, const CopyOp& op);
  void Record(Event& event, cudaStream_t stream);
  void WaitFor(cudaStream_t stream, const Event& event);
  bool Done(const Event& event);
  void Synchronize(const Event& event);
  void Synchronize();

  // Each returns null or false where CUDA would fail.
  std::byte* Allocate(int64_t bytes);
  void Free(void* data);
  SharedMemory::Handle Export(void* data);
  std::byte* Import(const SharedMemory::Handle& handle);
  bool Pin(void* host, int64_t bytes);
  std::byte* Pinned(void* host) const { return pinned_.at(host).get(); }
  void Unmap(void* data);
  void Unpin(void* host);

  // The rest is what a framework does.

  // As a caching allocator: the release poisons the memory on `stream`, for immediate reuse there.
  Buffer AllocateCached(int64_t bytes, cudaStream_t stream);
  void Compute(cudaStream_t stream, const std::vector<Access>& accesses, std::function<void()> run);
  // Runs all work of `stream`, and lets the host know.
  void Finish(cudaStream_t stream);
  // Runs one operation of some stream, if it can.
  void Advance(uint64_t choice);
  // A kernel that runs until every GPU has launched its counterpart.
  void Collective(cudaStream_t stream);
  uint32_t foreign_collectives() const { return collectives_; }
  // The last operation on `stream` is a collective, which has to come after the one before.
  void NoteCollective(cudaStream_t stream);
  // Runs all work of `stream`, unknown to the host.
  void Drain(cudaStream_t stream);
  // What another thread's first launch does: the next call blocks until the GPU is idle.
  void TakeContextLock() { context_locked_ = true; }
  // Ends the process, and with it its memory.
  void Exit();

 private:
  struct Operation;
  struct Mapping {
    int64_t bytes;
    uint64_t memory;  // the same in all processes
    std::shared_ptr<SharedMemory> file;
    bool owned = false;
  };

  Stream& Resolve(cudaStream_t stream);
  void Submit(Stream& stream, Operation operation);
  void Note(const Stream& stream, const Access& access);
  const std::pair<const std::byte* const, Mapping>* Find(const std::byte* data) const;
  bool Run(Stream& stream, int64_t position, bool may_block);
  void RunAll();
  void Observe(const Clock& clock);
  bool Observed(const Machine::Use& use) const;

  Machine& machine_;
  int index_;
  std::recursive_mutex mutex_;
  std::vector<std::unique_ptr<Stream>> streams_;  // the default one first
  Stream* last_submitted_ = nullptr;
  Clock observed_;  // by this process's host
  std::map<const std::byte*, Mapping> mappings_;
  std::map<void*, Buffer> pinned_;
  std::deque<std::vector<std::byte>> cache_;
  std::multimap<std::pair<cudaStream_t, int64_t>, std::byte*> released_;
  std::set<const void*> loaded_;
  int64_t allocated_bytes_ = 0;
  int64_t pinned_bytes_ = 0;
  uint32_t collectives_ = 0;
  Machine::Use last_collective_{};
  bool context_locked_ = false;
  Counts counts_;
};

struct Gpu::Event {
  Stream* stream = nullptr;  // until it is recorded
  int64_t position = 0;
  Clock clock;
};

}  // namespace freestep::fake
