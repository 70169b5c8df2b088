#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/transport/collective/backend.h"

namespace freestep::collective {

// A library that reaches only host memory, and whose calls block. It sums nothing: gradients go to
// their owners as they are, which takes the same bytes, and are added there in fp32.
class HostBackend : public Backend {
 public:
  // An accelerator's data takes a detour through the host.
  HostBackend(int world, bool accelerator) : world_(world), accelerator_(accelerator) {}

  std::optional<float> SumFactor(DType /*dtype*/) const override { return std::nullopt; }
  void AllGather(Stream& stream, const std::byte* own, std::byte* all, int64_t bytes,
                 Check check) final;
  void ReduceScatter(Stream& stream, const std::byte* all, std::byte* own, int64_t count,
                     DType dtype, Check check) final;
  void AllToAll(Stream& stream, Parcels sent, Parcels received, Check check) final;

 protected:
  int world() const { return world_; }

 private:
  virtual void AllGatherNow(const std::byte* own, std::byte* all, int64_t bytes, Check check) = 0;
  virtual void AllToAllNow(Parcels sent, Parcels received, Check check) = 0;

  void OnHost(Stream& stream, std::span<const std::byte> input, std::span<std::byte> output,
              absl::FunctionRef<void(std::byte*, std::byte*)> call);

  int world_;
  bool accelerator_;
  std::vector<std::byte> input_;
  std::vector<std::byte> output_;
};

}  // namespace freestep::collective
