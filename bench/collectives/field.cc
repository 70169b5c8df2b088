#include "bench/collectives/field.h"

#include <algorithm>
#include <climits>

#include "engine/transport/collective/collective_transport.h"
#include "engine/transport/peer_probe.h"

#ifdef FREESTEP_MPIEXEC
#include <mpi.h>

#include "engine/transport/collective/mpi_backend.h"
#endif

namespace freestep::bench {
namespace {

constexpr Seconds kTimeout(600);

#ifdef FREESTEP_MPIEXEC
class RawMpi : public Raw {
 public:
  using Raw::Raw;

  // MPI has no 16-bit sums, and counts in an int.
  bool Supports(const Workload& workload) const override {
    const auto fits = [&](const Shape& shape) {
      return CountOf(shape) * SizeOf(workload.dtype) <= INT_MAX;
    };
    return std::ranges::all_of(workload.shapes, fits) &&
           (workload.operation == Operation::kAllGather || workload.dtype == DType::kFloat32);
  }

 private:
  void Call(const Workload& workload, std::byte* own, std::byte* whole, int64_t count) override {
    if (workload.operation == Operation::kAllGather) {
      const auto bytes = static_cast<int>(count * SizeOf(workload.dtype));
      MPI_Allgather(own, bytes, MPI_BYTE, whole, bytes, MPI_BYTE, MPI_COMM_WORLD);
    } else {
      MPI_Reduce_scatter_block(whole, own, static_cast<int>(count), MPI_FLOAT, MPI_SUM,
                               MPI_COMM_WORLD);
    }
  }
};
#endif

std::unique_ptr<Gpu> OpenGpu(const Options& options, Job& job) {
  const int gpus = options.on_cpu ? 0 : CountGpus();
  return std::ranges::min(job.Exchange(gpus)) > 0 ? Gpu::Open(job.local_rank() % gpus) : nullptr;
}

}  // namespace

Field::Field(const Options& options, Job& job)
    : options_(options),
      gpu_(OpenGpu(options, job)),
      // A CPU rank waits for each transfer at once, so a thread could overlap nothing.
      scheduler_(gpu_ ? 0 : INT_MAX),
      host_(scheduler_) {
  if (options.ranks > 0 && options.ranks != job.world()) {
    throw Error("--ranks is ", options.ranks, ", but the launcher has started ", job.world());
  }
  Device& device = gpu_ ? gpu_->device() : host_;
  remarks_.push_back(absl::StrCat(job.world(), " rank(s) on ", gpu_ ? gpu_->name() : "the CPU"));
  const bool one_host = job.neighbours() == job.world();
  if (Admits("peer", one_host ? nullptr : "the ranks are on several hosts")) AddPeer(job, device);

  const char* no_nccl = gpu_ ? nullptr : "there is no GPU";
  const bool shares = gpu_ && job.neighbours() > CountGpus();
  if (std::ranges::max(job.Exchange(shares ? 1 : 0)) > 0) no_nccl = "ranks share a GPU";
  if (Admits("collective-nccl", no_nccl)) {
    AddCollective("collective-nccl", job, device, gpu_->NewNcclBackend(job));
  }
  if (Admits("nccl", no_nccl)) contenders_.push_back(gpu_->NewRawNccl(job));

  const char* no_mpi = job.on_mpi() ? nullptr : "this was built without MPI";
  if (Admits("collective-mpi", no_mpi)) {
#ifdef FREESTEP_MPIEXEC
    AddCollective("collective-mpi", job, host_, collective::MakeMpiBackend(false));
#endif
  }
  if (Admits("mpi", no_mpi)) {
#ifdef FREESTEP_MPIEXEC
    contenders_.push_back(std::make_unique<RawMpi>("mpi", host_, job.world()));
#endif
  }
  if (gpu_ && job.on_mpi()) remarks_.emplace_back("the rows on MPI move host memory");
  if (options.Wants("copy")) {
    contenders_.push_back(std::make_unique<Raw>("copy", device, job.world()));
  }
}

bool Field::Admits(const std::string& name, const char* obstacle) {
  if (!options_.Wants(name) || obstacle == nullptr) return options_.Wants(name);
  if (!options_.transports.empty()) throw Error("", name, " cannot run, since ", obstacle);
  remarks_.push_back(absl::StrCat("without ", name, ", since ", obstacle));
  return false;
}

void Field::AddPeer(Job& job, Device& device) {
  const auto all_gather = [&](const std::string& own) { return job.Exchange(own); };
  auto transport = ConnectPeers(PeerGroup::Join(job.rank(), all_gather, scheduler_, kTimeout),
                                device, scheduler_, std::nullopt);
  remarks_.push_back(transport->name());
  contenders_.push_back(OnTransport("peer", device, std::move(transport)));
}

void Field::AddCollective(const std::string& name, Job& job, Device& device,
                          std::shared_ptr<collective::Backend> backend) {
  using collective::CollectiveTransport;
  contenders_.push_back(OnTransport(
      name, device,
      std::make_unique<CollectiveTransport>(job.NewMail(), std::move(backend), device, scheduler_,
                                            CollectiveTransport::Options{kTimeout})));
}

}  // namespace freestep::bench
