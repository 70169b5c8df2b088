#include "tests/engine/simulator.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <stdexcept>

#include "engine/transport/peer_transport.h"
#include "tests/engine/local_job.h"

namespace freestep {
namespace {

// All ones is a NaN in every floating-point type.
constexpr std::byte kPoison{0xff};

// Lets other ranks run in the middle of an add, and so while its sender holds a lock.
class PreemptedStream : public HostStream {
 public:
  PreemptedStream(Simulator& simulator, int rank)
      : HostStream(simulator.NewQueue(rank)), simulator_(simulator), rank_(rank) {}

  void Add(std::vector<AddOp> ops) override {
    // An add reads, and later writes: whatever another rank adds in between is lost.
    std::vector<std::vector<float>> before;
    before.reserve(ops.size());
    for (const AddOp& op : ops) before.emplace_back(op.to, op.to + op.count);
    simulator_.Preempt(rank_);
    for (size_t at = 0; at < ops.size(); ++at) std::ranges::copy(before[at], ops[at].to);
    HostStream::Add(std::move(ops));
  }

 private:
  Simulator& simulator_;
  int rank_;
};

}  // namespace

Simulator::Simulator(int world, uint64_t seed)
    : random_(seed), eagerness_(random_.Between(0, 4)), ranks_(world), running_(&ranks_.front()) {}

void Simulator::Start(int rank) {
  std::unique_lock lock(mutex_);
  ranks_[rank].turn.wait(lock, [&] { return running_ == &ranks_[rank]; });
}

void Simulator::Finish(int rank) {
  ranks_[rank].finished = true;
  PassTurn();
}

void Simulator::Yield(int rank) {
  for (int task = random_.Between(0, eagerness_); task > 0; --task) {
    if (const auto queue = random_.Of(ranks_[rank].queues).lock()) queue->RunOne();
  }
  Preempt(rank);
}

void Simulator::Preempt(int rank) {
  if (random_.OneIn(3)) Switch(rank);
}

void Simulator::Sleep(int rank, const std::atomic<uint32_t>& word, uint32_t seen) {
  ranks_[rank].can_run = [&word, seen] { return word.load() != seen; };
  Switch(rank);
  ranks_[rank].can_run = [] { return true; };
  if (deadlocked_) throw std::logic_error("deadlock: every rank waits for another");
}

std::shared_ptr<WorkQueue> Simulator::NewQueue(int rank) {
  auto queue = std::make_shared<WorkQueue>();
  ranks_[rank].queues.push_back(queue);
  return queue;
}

void Simulator::PassTurn() {
  std::vector<Rank*> unfinished;
  std::vector<Rank*> ready;
  for (Rank& rank : ranks_) {
    if (rank.finished) continue;
    unfinished.push_back(&rank);
    if (rank.can_run()) ready.push_back(&rank);
  }
  if (unfinished.empty()) return;
  deadlocked_ |= ready.empty();
  Rank* next = random_.Of(deadlocked_ ? unfinished : ready);
  const std::lock_guard lock(mutex_);
  running_ = next;
  next->turn.notify_one();
}

void Simulator::Switch(int rank) {
  PassTurn();
  Start(rank);
}

SimulatedRank::SimulatedRank(Simulator& simulator, int rank)
    : simulator_(simulator),
      rank_(rank),
      compute_queue_(simulator.NewQueue(rank)),
      compute_(compute_queue_) {}

std::unique_ptr<Stream> SimulatedRank::NewStream() {
  return std::make_unique<PreemptedStream>(simulator_, rank_);
}

Buffer SimulatedRank::Allocate(int64_t bytes) {
  const auto reused = released_.find(bytes);
  std::byte* data = reused != released_.end()
                        ? released_.extract(reused).mapped()
                        : memory_.emplace_back(std::max<int64_t>(bytes, 1), kPoison).data();
  return {data, [this, bytes](std::byte* released) {
            Compute([=] { std::fill_n(released, bytes, kPoison); });
            released_.emplace(bytes, released);
          }};
}

void SimulateRanks(int world, uint64_t seed,
                   const std::function<void(SimulatedRank&, Transport&)>& body) {
  Simulator simulator(world, seed);
  OnEachRank(world, [&](int rank, const PeerGroup::AllGather& all_gather) {
    SCOPED_TRACE(::testing::Message() << "seed " << seed << ", rank " << rank << " of " << world);
    const auto all_gather_then_start = [&](const std::string& own) {
      std::vector<std::string> messages = all_gather(own);
      simulator.Start(rank);
      return messages;
    };
    try {
      SimulatedRank self(simulator, rank);
      PeerTransport transport(PeerGroup::Join(rank, all_gather_then_start, self, Seconds(1)), self,
                              self);
      body(self, transport);
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    simulator.Finish(rank);
  });
}

}  // namespace freestep
