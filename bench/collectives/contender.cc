#include "bench/collectives/contender.h"

#include <utility>

namespace freestep::bench {
namespace {

class TransportContender : public Contender {
 public:
  TransportContender(std::string name, Device& device, std::unique_ptr<Transport> transport)
      : Contender(std::move(name), device), transport_(std::move(transport)) {}
  ~TransportContender() override {
    if (std::uncaught_exceptions() == 0) transport_->Leave();
  }

  Memory Prepare(const Workload& workload) override {
    workload_ = &workload;
    const int world = transport_->world();
    const int64_t size = SizeOf(workload.dtype);
    Stripes stripes(world);
    std::vector<std::vector<ParamId>> params;
    int64_t whole_bytes = 0;
    extents_.clear();
    for (ParamId next = 0; const Shape& shape : workload.shapes) {
      stripes.Align();
      params.emplace_back();
      Extent& extent = extents_.emplace_back("freestep: fetch a unit", whole_bytes);
      for (const int64_t count : shape) {
        stripes.Append(next, count * world, gathers() ? size : SizeOf(DType::kFloat32));
        stripes.AppendSegments(next, 0, count * world, extent.bytes, extent.table);
        extent.bytes += count * world * (gathers() ? size : SizeOf(DType::kFloat32));
        params.back().push_back(next++);
      }
      whole_bytes += Aligned(extent.bytes);
    }
    Catalog catalog(workload.transfers.size());
    for (size_t at = 0; at < catalog.size(); ++at) {
      catalog[IndexOf(at)] = stripes.RangesOf(params[workload.transfers[at].shape]);
    }
    region_ = gathers() ? transport_->AllocateShards(
                              {stripes.bytes(), whole_bytes, 0, false, catalog}, purpose_)
                        : transport_->AllocateSums({stripes.bytes(), {}, catalog}, purpose_);
    Memory memory{workload.shapes, {}, gathers() ? workload.dtype : DType::kFloat32};
    for (const auto& unit : params) {
      memory.own.push_back(region_->local() + stripes.offset(unit[0]));
    }
    return memory;
  }

  void Release() override {
    region_ = nullptr;
    transport_->Fence(purpose_);
  }

  void Meet() override {
    for (size_t at = 0; gathers() && at < extents_.size(); ++at) {
      transport_->Expose(*region_, extents_[at]);
    }
    transport_->Fence(purpose_);
  }

  void Start(size_t at, std::byte* whole) override {
    if (at == 0) transport_->EndBackward();
    const Transfer& transfer = workload_->transfers[at];
    if (!transfer.needed[transport_->rank()]) return;
    Extent& extent = extents_[transfer.shape];
    extent.index = IndexOf(at);
    if (gathers()) {
      started_.push_back(transport_->Fetch(*region_, extent, whole));
    } else {
      parts_.clear();
      for (const Segment& segment : extent.table) {
        parts_.push_back({segment.owner, segment.remote,
                          whole + segment.local / 4 * SizeOf(workload_->dtype), workload_->dtype, 1,
                          segment.bytes / 4});
      }
      started_.push_back(transport_->Add(*region_, extent.index, parts_, add_label_));
    }
    transport_->Flush();
  }

  void Finish() override {
    for (const std::shared_ptr<Event>& event : started_) event->Wait();
    started_.clear();
  }

 private:
  bool gathers() const { return workload_->operation == Operation::kAllGather; }
  // Buckets go last first.
  int IndexOf(size_t at) const {
    return static_cast<int>(gathers() ? at : workload_->transfers.size() - 1 - at);
  }

  const Purpose purpose_{"the benchmark"};
  const std::string add_label_ = "freestep: add a bucket";
  std::unique_ptr<Transport> transport_;
  const Workload* workload_ = nullptr;
  std::shared_ptr<Region> region_;
  std::vector<Extent> extents_;  // by shape; of the sums, if it does not gather
  std::vector<Contribution> parts_;
  std::vector<std::shared_ptr<Event>> started_;
};

}  // namespace

Contender::Memory Raw::Prepare(const Workload& workload) {
  workload_ = &workload;
  Memory memory{.shapes = {}, .own = {}, .own_dtype = workload.dtype};
  for (const Shape& shape : workload.shapes) {
    const int64_t bytes = CountOf(shape) * SizeOf(workload.dtype) * (communicates() ? 1 : world_);
    memory.shapes.push_back({CountOf(shape)});
    memory.own.push_back(own_.emplace_back(device().Allocate(bytes)).get());
    // Pages that were never written would all be one.
    device().compute().Zero({{memory.own.back(), bytes}});
  }
  return memory;
}

void Raw::Start(size_t transfer, std::byte* whole) {
  const int shape = workload_->transfers[transfer].shape;
  Call(*workload_, own_[shape].get(), whole, CountOf(workload_->shapes[shape]));
}

void Raw::Call(const Workload& workload, std::byte* own, std::byte* whole, int64_t count) {
  if (workload.operation == Operation::kReduceScatter) std::swap(own, whole);
  device().compute().Copy({{own, whole, count * world_ * SizeOf(workload.dtype)}});
}

std::unique_ptr<Contender> OnTransport(std::string name, Device& device,
                                       std::unique_ptr<Transport> transport) {
  return std::make_unique<TransportContender>(std::move(name), device, std::move(transport));
}

}  // namespace freestep::bench
