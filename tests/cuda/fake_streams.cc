// The fake's streams and events.
#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tests/cuda/fake_machine.h"

namespace freestep::fake {
namespace {

void Merge(Clock& into, const Clock& other) {
  for (const auto& [stream, position] : other) into[stream] = std::max(into[stream], position);
}

bool Covers(const Clock& clock, const Machine::Use& use) {
  const auto entry = clock.find(use.stream);
  return entry != clock.end() && entry->second >= use.position;
}

}  // namespace

struct Gpu::Operation {
  std::function<void()> run = [] {};
  std::vector<std::pair<Stream*, int64_t>> after = {};
  uint32_t collective = 0;
};

struct Gpu::Stream {
  int id = 0;
  Clock clock;
  std::deque<Operation> queue;
  int64_t finished = 0;

  int64_t submitted() const { return finished + std::ssize(queue); }
};

thread_local Gpu* Gpu::of_thread = nullptr;
Gpu* Gpu::of_process = nullptr;
thread_local int Gpu::made_current = 0;

Gpu& Gpu::Current() { return of_thread != nullptr ? *of_thread : *of_process; }

Gpu::Gpu(Machine& machine, int index) : machine_(machine), index_(index) { NewStream(); }

Gpu::~Gpu() = default;

std::unique_lock<std::recursive_mutex> Gpu::Enter() {
  std::unique_lock lock(mutex_);
  if (made_current == 0) Fault("a CUDA call on a thread whose current GPU may be another");
  on_call();
  if (std::exchange(context_locked_, false)) RunAll();
  return lock;
}

void Gpu::Fault(const std::string& text) const {
  machine_.fault(absl::StrCat("GPU ", index_, ": ", text));
}

Gpu::Stream* Gpu::NewStream() {
  streams_.push_back(std::make_unique<Stream>());
  streams_.back()->id = static_cast<int>(streams_.size());
  return streams_.back().get();
}

Gpu::Stream& Gpu::Resolve(cudaStream_t stream) {
  return stream == nullptr ? *streams_[0] : *reinterpret_cast<Stream*>(stream);
}

void Gpu::Submit(Stream& stream, Operation operation) {
  if (machine_.hardware.one_queue && last_submitted_ != nullptr) {
    operation.after.emplace_back(last_submitted_, last_submitted_->submitted());
  }
  last_submitted_ = &stream;
  stream.queue.push_back(std::move(operation));
  stream.clock[stream.id] = stream.submitted();
}

void Gpu::Compute(cudaStream_t handle, const std::vector<Access>& accesses,
                  std::function<void()> run) {
  const std::lock_guard lock(mutex_);
  Stream& stream = Resolve(handle);
  Submit(stream, {.run = std::move(run)});
  for (const Access& access : accesses) Note(stream, access);
}

void Gpu::Launch(cudaStream_t stream, const void* kernel, const std::vector<Access>& accesses,
                 std::function<void()> run) {
  if (loaded_.insert(kernel).second) {
    ++counts_.host_waits;
    RunAll();
  }
  ++counts_.launches;
  Compute(stream, accesses, std::move(run));
}

void Gpu::Copy(cudaStream_t stream, const CopyOp& op) {
  ++counts_.copies;
  std::vector<Access> accesses;
  if (Find(op.from) != nullptr) accesses.push_back(Reads(op.from, op.bytes));
  if (Find(op.to) != nullptr) accesses.push_back(Writes(op.to, op.bytes));
  Compute(stream, accesses, [op] { std::copy_n(op.from, op.bytes, op.to); });
}

void Gpu::Note(const Stream& stream, const Access& access) {
  if (access.bytes == 0) return;
  const auto* mapping = Find(access.data);
  const int64_t begin = mapping != nullptr ? access.data - mapping->first : 0;
  if (mapping == nullptr || begin + access.bytes > mapping->second.bytes) {
    return Fault("an access to memory that the GPU has not mapped");
  }
  const Machine::Use use{this,         stream.id, stream.submitted(), begin, begin + access.bytes,
                         access.writes};
  std::vector<Machine::Use>& uses = machine_.uses[mapping->second.memory];
  std::erase_if(uses, [this](const Machine::Use& earlier) { return Observed(earlier); });
  for (const Machine::Use& other : uses) {
    if (other.end <= use.begin || use.end <= other.begin || !(other.writes || use.writes)) continue;
    if (other.gpu == this && other.stream == use.stream && other.position == use.position) {
      return Fault("one launch writes memory that it also touches elsewhere");
    }
    if (other.gpu != this || !Covers(stream.clock, other)) {
      return Fault(absl::StrCat("stream ", use.stream, use.writes ? " writes" : " reads",
                                " memory that stream ", other.stream, " of GPU ", other.gpu->index_,
                                " may still be ", other.writes ? "writing" : "reading"));
    }
  }
  uses.push_back(use);
}

bool Gpu::Observed(const Machine::Use& use) const { return Covers(use.gpu->observed_, use); }

void Gpu::Observe(const Clock& clock) { Merge(observed_, clock); }

void Gpu::Record(Event& event, cudaStream_t handle) {
  Stream& stream = Resolve(handle);
  Submit(stream, {});
  event = {&stream, stream.submitted(), stream.clock};
}

void Gpu::WaitFor(cudaStream_t handle, const Event& event) {
  if (event.stream == nullptr) return Fault("a stream waits for an event that was never recorded");
  Stream& stream = Resolve(handle);
  Merge(stream.clock, event.clock);
  Submit(stream, {.after = {{event.stream, event.position}}});
}

bool Gpu::Done(const Event& event) {
  if (event.stream == nullptr) {
    Fault("the host asks about an event that was never recorded");
    return true;
  }
  if (event.stream->finished < event.position) return false;
  Observe(event.clock);
  return true;
}

void Gpu::Synchronize(const Event& event) {
  ++counts_.host_waits;
  if (event.stream != nullptr) Run(*event.stream, event.position, true);
  Done(event);
}

void Gpu::Synchronize() {
  ++counts_.host_waits;
  RunAll();
  for (const auto& stream : streams_) Observe(stream->clock);
}

void Gpu::Finish(cudaStream_t handle) {
  const std::lock_guard lock(mutex_);
  Drain(handle);
  Observe(Resolve(handle).clock);
}

void Gpu::Advance(uint64_t choice) {
  Stream& stream = *streams_[choice % streams_.size()];
  Run(stream, std::min(stream.finished + 1, stream.submitted()), false);
}

void Gpu::Collective(cudaStream_t stream) {
  Submit(Resolve(stream), {.collective = ++collectives_});
  NoteCollective(stream);
  machine_.collectives =
      std::ranges::min_element(machine_.gpus, {}, &Gpu::collectives_)->collectives_;
}

void Gpu::NoteCollective(cudaStream_t handle) {
  const std::lock_guard lock(mutex_);
  const Stream& stream = Resolve(handle);
  const Machine::Use last =
      std::exchange(last_collective_, {this, stream.id, stream.submitted(), 0, 0, true});
  if (last.gpu != nullptr && !Observed(last) && !Covers(stream.clock, last)) {
    Fault("two collectives may run in either order");
  }
}

void Gpu::Drain(cudaStream_t handle) {
  const std::lock_guard lock(mutex_);
  Stream& stream = Resolve(handle);
  Run(stream, stream.submitted(), true);
}

bool Gpu::Run(Stream& stream, int64_t position, bool may_block) {
  while (stream.finished < position) {
    const Operation& next = stream.queue.front();
    for (const auto& [other, reached] : next.after) {
      if (!Run(*other, reached, may_block)) return false;
    }
    for (uint32_t launched = 0; (launched = machine_.collectives) < next.collective;) {
      if (!may_block) return false;
      sleep(machine_.collectives, launched);
    }
    next.run();
    stream.queue.pop_front();
    ++stream.finished;
  }
  return true;
}

void Gpu::RunAll() {
  for (const auto& stream : streams_) Run(*stream, stream->submitted(), true);
}

}  // namespace freestep::fake
