#include "engine/transport/peer_group.h"

#include <array>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <new>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"

namespace freestep {

struct PeerGroup::Page {
  struct Arrival {
    std::array<char, 256> text{};
    uint64_t digest = 0;
    std::array<char, 1000> message{};
    size_t message_size = 0;
    bool failed = false;  // the message is then the cause
  };

  std::atomic<uint32_t> fences = 0;
  // By the parity of the fence: no rank gets two fences ahead of one that is still reading.
  std::array<Arrival, 2> arrivals;
  // The holder's rank plus one, or zero.
  std::atomic<uint32_t> lock = 0;
  std::atomic<uint32_t> left = 0;
};

// Containers and network namespaces count as hosts of their own.
std::string HostIdentity() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  for (const char* space : {"/proc/self/ns/net", "/proc/self/ns/pid"}) {
    id += std::filesystem::read_symlink(space).string();
  }
  return id;
}

std::unique_ptr<PeerGroup> PeerGroup::Join(int rank, const AllGather& all_gather,
                                           Scheduler& scheduler, Seconds timeout) {
  auto own = SharedMemory::Create(sizeof(Page));
  new (own->data()) Page;
  const std::string host = HostIdentity();
  const std::vector<std::string> messages = all_gather(own->handle().Encode() + host);

  std::unique_ptr<PeerGroup> group(new PeerGroup(rank, scheduler, timeout));
  group->pages_.resize(messages.size());
  group->pages_[rank] = std::move(own);
  for (int peer = 0; peer < group->world(); ++peer) {
    if (messages[peer].substr(sizeof(SharedMemory::Handle)) != host) {
      throw Error("ranks ", rank, " and ", peer,
                  R"( are on different hosts, but the transport is "peer". Use "auto".)");
    }
  }
  for (int peer = 0; peer < group->world(); ++peer) {
    if (peer == rank) continue;
    group->pages_[peer] = SharedMemory::Open(SharedMemory::Handle::Decode(messages[peer]));
  }
  group->Fence({"start-up"});
  return group;
}

void PeerGroup::Fence(const Purpose& purpose) { Meet(purpose, "", false); }

std::vector<std::string> PeerGroup::Exchange(const Purpose& purpose,
                                             absl::FunctionRef<std::string()> step) {
  std::string own;
  bool failed = false;
  try {
    own = step();
  } catch (const Error& error) {
    own = error.cause();
    failed = true;
  }
  Meet(purpose, own, failed);
  std::vector<std::string> messages;
  for (int peer = 0; peer < world(); ++peer) {
    const Page::Arrival& arrival = page(peer).arrivals[fences_ % 2];
    messages.emplace_back(arrival.message.data(), arrival.message_size);
    if (arrival.failed) throw SharedError("on rank ", peer, ", ", messages.back());
  }
  return messages;
}

void PeerGroup::Agree(const Purpose& purpose, absl::FunctionRef<void()> step) {
  Exchange(purpose, [&] {
    step();
    return std::string();
  });
}

void PeerGroup::Leave() {
  page(rank_).left.store(1);
  scheduler_.Wake(page(rank_).left);
  const Seconds deadline = scheduler_.Elapsed() + timeout_;
  for (int peer = 0; peer < world(); ++peer) {
    while (Present(peer) && scheduler_.Elapsed() <= deadline) scheduler_.Sleep(page(peer).left, 0);
  }
}

void PeerGroup::WithLock(int owner, absl::FunctionRef<void()> work) {
  std::atomic<uint32_t>& lock = page(owner).lock;
  const Seconds deadline = scheduler_.Elapsed() + timeout_;
  for (uint32_t held = 0; !lock.compare_exchange_strong(held, rank_ + 1); held = 0) {
    scheduler_.Sleep(lock, held);
    if (lock.load() != held) continue;
    const uint32_t holder = held - 1;
    if (!pages_[holder]->CreatorPresent() && lock.load() == held) {
      throw Error("rank ", holder,
                  " exited while adding gradients. The cause is in its own output.");
    }
    if (scheduler_.Elapsed() > deadline) {
      throw Error("rank ", holder, " has been adding one bucket for ", timeout_.count(), " s");
    }
  }
  const absl::Cleanup unlock = [&] {
    lock.store(0);
    scheduler_.Wake(lock);
  };
  work();
}

PeerGroup::Page& PeerGroup::page(int rank) const {
  return *reinterpret_cast<Page*>(pages_[rank]->data());
}

bool PeerGroup::Present(int rank) const {
  return page(rank).left.load() == 0 && pages_[rank]->CreatorPresent();
}

void PeerGroup::Meet(const Purpose& purpose, std::string_view message, bool failed) {
  if (!failed_at_.empty()) throw Error("the ranks lost each other at ", failed_at_);
  failed_at_ = purpose.text;
  observer_->Arrive(purpose.text);
  const absl::Cleanup depart = [this] { observer_->Depart(); };
  Page& own = page(rank_);
  Page::Arrival& arrival =
      own.arrivals[++fences_ % 2] = {.digest = purpose.digest, .failed = failed};
  arrival.message_size = message.copy(arrival.message.data(), arrival.message.size());
  purpose.text.copy(arrival.text.data(), arrival.text.size() - 1);
  own.fences.store(fences_);
  scheduler_.Wake(own.fences);
  AwaitArrivals(purpose);
  std::vector<Purpose> purposes;
  for (int peer = 0; peer < world(); ++peer) {
    const Page::Arrival& other = page(peer).arrivals[fences_ % 2];
    purposes.push_back({other.text.data(), other.digest});
  }
  ComparePurposes(purposes);
  failed_at_.clear();
}

void PeerGroup::AwaitArrivals(const Purpose& purpose) {
  const auto late = [this](int peer) { return page(peer).fences.load() == fences_ - 1; };
  const Seconds deadline = scheduler_.Elapsed() + timeout_;
  for (int awaited = 0; awaited < world(); ++awaited) {
    while (late(awaited)) {
      scheduler_.Sleep(page(awaited).fences, fences_ - 1);
      if (!late(awaited)) break;
      scheduler_.CheckInterrupts();
      std::vector<int> missing;
      for (int peer = awaited; peer < world(); ++peer) {
        if (!late(peer)) continue;
        // It may arrive and then exit between the first two looks.
        if (!Present(peer) && late(peer)) {
          throw Error("", ExitedWhileAwaited(peer, rank_, purpose.text), "\n",
                      observer_->ExplainLoss());
        }
        missing.push_back(peer);
      }
      if (!missing.empty() && scheduler_.Elapsed() > deadline) {
        throw Error("", WaitedTooLong(rank_, timeout_.count(), purpose.text,
                                      "rank " + absl::StrJoin(missing, ", ")));
      }
    }
  }
}

}  // namespace freestep
