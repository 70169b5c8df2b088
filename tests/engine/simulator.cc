#include "tests/engine/simulator.h"

#include <gtest/gtest.h>

#include <stdexcept>

#include "tests/engine/local_job.h"

namespace freestep {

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
  for (int task = random_.Between(0, eagerness_); task > 0 && !ranks_[rank].queues.empty();
       --task) {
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

void SimulateGroup(int world, uint64_t seed, Backend& backend,
                   const std::function<void(SimulatedRank&, std::shared_ptr<PeerGroup>)>& body) {
  Simulator simulator(world, seed);
  OnEachRank(world, [&](int rank, const PeerGroup::AllGather& all_gather) {
    SCOPED_TRACE(::testing::Message() << "seed " << seed << ", rank " << rank << " of " << world);
    const auto all_gather_then_start = [&](const std::string& own) {
      std::vector<std::string> messages = all_gather(own);
      simulator.Start(rank);
      return messages;
    };
    try {
      const std::unique_ptr<SimulatedRank> self = backend.NewRank(simulator, rank);
      body(*self, PeerGroup::Join(rank, all_gather_then_start, *self, Seconds(1)));
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    simulator.Finish(rank);
  });
}

void SimulateRanks(int world, uint64_t seed, Backend& backend,
                   const std::function<void(SimulatedRank&, Transport&)>& body) {
  SimulateGroup(world, seed, backend, [&](SimulatedRank& self, std::shared_ptr<PeerGroup> group) {
    const std::unique_ptr<Transport> transport = backend.Connect(std::move(group), self);
    body(self, *transport);
    transport->Leave();
  });
}

}  // namespace freestep
