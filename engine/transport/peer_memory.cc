#include "engine/transport/peer_memory.h"

#include <algorithm>
#include <mutex>
#include <ranges>
#include <string>
#include <utility>

#include "engine/device/accelerator.h"
#include "engine/device/host_memory.h"
#include "engine/device/shared_memory.h"

namespace freestep {
namespace {

using Handle = SharedMemory::Handle;

// Exported device memory, and a token of each rank that may have it mapped. A token is a file that
// its rank holds for as long as the mappings, so it also goes if the rank dies.
struct Loan {
  Buffer memory;
  std::vector<std::unique_ptr<SharedMemory>> borrowers;
};

// Loans that have outlived their transport. They stay until the process ends.
std::mutex forsaken_mutex;
std::vector<Loan>* const forsaken = new std::vector<Loan>;

Buffer AsBuffer(std::shared_ptr<SharedMemory> memory) {
  std::byte* data = memory->data();
  return {std::move(memory), data};
}

}  // namespace

// The loans that this rank itself no longer needs.
class PeerMemory::Loans {
 public:
  ~Loans() {
    FreeReturned();
    const std::lock_guard lock(forsaken_mutex);
    forsaken->append_range(std::views::as_rvalue(loans_));
  }

  void Retire(Loan loan) {
    {
      const std::lock_guard lock(mutex_);
      loans_.push_back(std::move(loan));
    }
    FreeReturned();
  }

  void FreeReturned() {
    const std::lock_guard lock(mutex_);
    std::erase_if(loans_, [](const Loan& loan) {
      return std::ranges::none_of(loan.borrowers, &SharedMemory::CreatorPresent);
    });
  }

 private:
  std::mutex mutex_;
  std::vector<Loan> loans_;
};

PeerMemory::PeerMemory(PeerGroup& group, Device& device)
    : group_(group), accelerator_(device.accelerator()), loans_(std::make_shared<Loans>()) {}

Parts PeerMemory::Share(int64_t bytes, Placement placement, const Purpose& purpose) {
  bytes = std::max<int64_t>(bytes, 1);
  const Purpose sized{purpose.text, Mix(Mix(purpose.digest, bytes), static_cast<int>(placement))};
  return placement == Placement::kHost ? ShareOnHost(bytes, sized) : ShareOnDevice(bytes, sized);
}

Buffer PeerMemory::Keep(int64_t bytes, const Purpose& purpose) {
  Buffer memory;
  group_.Agree(purpose, [&] { memory = accelerator_->AllocateApart(bytes); });
  return memory;
}

void PeerMemory::FreeReturnedLoans() { loans_->FreeReturned(); }

Parts PeerMemory::ShareOnHost(int64_t bytes, const Purpose& purpose) {
  group_.Agree(purpose, [&] {
    if (accelerator_ != nullptr) CheckRoomToPin(bytes * group_.world(), purpose.text);
  });
  std::shared_ptr<SharedMemory> own;
  const std::vector<std::string> handles = group_.Exchange(purpose, [&] {
    own = SharedMemory::Create(bytes);
    own->Commit();
    return own->handle().Encode();
  });
  Parts parts{.mapped = {}, .pinned = accelerator_ != nullptr ? own->data() : nullptr};
  group_.Agree(purpose, [&] {
    for (int peer = 0; peer < group_.world(); ++peer) {
      const Buffer part =
          AsBuffer(peer == group_.rank() ? own : SharedMemory::Open(Handle::Decode(handles[peer])));
      parts.mapped.push_back(accelerator_ != nullptr ? accelerator_->Pin(part, bytes) : part);
    }
  });
  return parts;
}

Parts PeerMemory::ShareOnDevice(int64_t bytes, const Purpose& purpose) {
  struct Share {
    ~Share() {
      imports.clear();
      token = nullptr;
      loans->Retire(std::move(loan));
    }

    std::shared_ptr<Loans> loans;
    Loan loan;
    std::unique_ptr<SharedMemory> token;
    std::vector<Buffer> imports;
  };
  // All ranks have now dropped what they were going to drop before this call.
  group_.Fence(purpose);
  FreeReturnedLoans();
  const auto share = std::make_shared<Share>();
  share->loans = loans_;
  const std::vector<std::string> offers = group_.Exchange(purpose, [&] {
    share->loan.memory = accelerator_->AllocateApart(bytes);
    share->token = SharedMemory::Create(1);
    const bool alone = group_.world() == 1;
    return share->token->handle().Encode() +
           (alone ? "" : accelerator_->Export(share->loan.memory.get()));
  });
  Parts parts;
  group_.Agree(purpose, [&] {
    for (int peer = 0; peer < group_.world(); ++peer) {
      if (peer == group_.rank()) continue;
      share->loan.borrowers.push_back(SharedMemory::Open(Handle::Decode(offers[peer])));
    }
    for (int peer = 0; peer < group_.world(); ++peer) {
      const Buffer& part = peer == group_.rank() ? share->loan.memory
                                                 : share->imports.emplace_back(accelerator_->Import(
                                                       offers[peer].substr(sizeof(Handle))));
      parts.mapped.emplace_back(share, part.get());
    }
  });
  return parts;
}

}  // namespace freestep
