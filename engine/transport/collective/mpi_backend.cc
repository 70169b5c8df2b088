#include "engine/transport/collective/mpi_backend.h"

#include <mpi.h>

#include <algorithm>
#include <climits>
#include <numeric>
#include <ranges>
#include <utility>

#include "engine/error.h"
#include "engine/transport/collective/host_backend.h"

namespace freestep::collective {
namespace {

// A communicator whose calls never meet the program's own. An error in one ends the job.
struct Communicator {
  Communicator() {
    MPI_Comm_dup(MPI_COMM_WORLD, &handle);
    MPI_Comm_rank(handle, &rank);
    MPI_Comm_size(handle, &world);
  }
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { MPI_Comm_free(&handle); }

  MPI_Comm handle = MPI_COMM_NULL;
  int rank = 0;
  int world = 0;
};

int Count(int64_t count) {
  if (count > INT_MAX) throw Error("MPI cannot move ", MiB(count), " from one rank in one call");
  return static_cast<int>(count);
}

struct Split {
  explicit Split(std::span<const int64_t> bytes) : counts(bytes.size()), starts(bytes.size()) {
    Count(std::reduce(bytes.begin(), bytes.end()));
    std::ranges::transform(bytes, counts.begin(), Count);
    std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), 0);
  }

  std::vector<int> counts;
  std::vector<int> starts;
};

// MPI moves nothing outside its calls, so a round runs when it is polled.
class MpiMail : public Mail {
 public:
  int rank() const override { return comm_.rank; }
  int world() const override { return comm_.world; }

  void Post(std::string own) override {
    own_ = std::move(own);
    sent_.bytes = std::ssize(own_);
    own_.copy(sent_.start.data(), sent_.start.size());
    MPI_Iallgather(&sent_, sizeof sent_, MPI_BYTE, slots_.data(), sizeof sent_, MPI_BYTE,
                   comm_.handle, &request_);
  }

  std::optional<std::vector<std::string>> Poll() override {
    MPI_Wait(&request_, MPI_STATUS_IGNORE);
    const auto sizes =
        slots_ | std::views::transform(&Slot::bytes) | std::ranges::to<std::vector>();
    std::vector<std::string> messages;
    if (std::ranges::max(sizes) <= std::ssize(sent_.start)) {
      for (const Slot& slot : slots_) messages.emplace_back(slot.start.data(), slot.bytes);
      return messages;
    }
    const Split split(sizes);
    std::string all(split.starts.back() + split.counts.back(), '\0');
    MPI_Allgatherv(own_.data(), Count(sent_.bytes), MPI_BYTE, all.data(), split.counts.data(),
                   split.starts.data(), MPI_BYTE, comm_.handle);
    for (int rank = 0; rank < comm_.world; ++rank) {
      messages.push_back(all.substr(split.starts[rank], split.counts[rank]));
    }
    return messages;
  }

 private:
  // Most votes fit, and take one call.
  struct Slot {
    int64_t bytes = 0;
    std::array<char, 184> start{};
  };

  Communicator comm_;
  std::string own_;
  Slot sent_;
  std::vector<Slot> slots_{static_cast<size_t>(comm_.world)};
  MPI_Request request_ = MPI_REQUEST_NULL;
};

class MpiBackend : public HostBackend {
 public:
  MpiBackend(std::unique_ptr<Communicator> comm, bool accelerator)
      : HostBackend(comm->world, accelerator), comm_(std::move(comm)) {}

  std::string name() const override { return "MPI"; }

 private:
  void AllGatherNow(const std::byte* own, std::byte* all, int64_t bytes, Check /*check*/) override {
    const void* from = own == all + comm_->rank * bytes ? MPI_IN_PLACE : own;
    MPI_Allgather(from, Count(bytes), MPI_BYTE, all, Count(bytes), MPI_BYTE, comm_->handle);
  }

  void AllToAllNow(Parcels sent, Parcels received, Check /*check*/) override {
    Split out(sent.bytes);
    Split in(received.bytes);
    out.counts[comm_->rank] = in.counts[comm_->rank] = 0;
    MPI_Alltoallv(sent.data, out.counts.data(), out.starts.data(), MPI_BYTE, received.data,
                  in.counts.data(), in.starts.data(), MPI_BYTE, comm_->handle);
  }

  std::unique_ptr<Communicator> comm_;
};

}  // namespace

std::unique_ptr<Mail> MakeMpiMail() { return std::make_unique<MpiMail>(); }

std::shared_ptr<Backend> MakeMpiBackend(bool accelerator) {
  return std::make_shared<MpiBackend>(std::make_unique<Communicator>(), accelerator);
}

}  // namespace freestep::collective
