#include "engine/transport/collective/host_backend.h"

#include <algorithm>
#include <numeric>

#include "engine/error.h"

namespace freestep::collective {
namespace {

std::span<std::byte> All(const Backend::Parcels& parcels) {
  return {parcels.data, parcels.data + std::reduce(parcels.bytes.begin(), parcels.bytes.end())};
}

}  // namespace

void HostBackend::AllGather(Stream& stream, const std::byte* own, std::byte* all, int64_t bytes,
                            Check check) {
  OnHost(stream, {own, own + bytes}, {all, all + bytes * world_},
         [&](std::byte* input, std::byte* output) { AllGatherNow(input, output, bytes, check); });
}

void HostBackend::ReduceScatter(Stream& /*stream*/, const std::byte* /*all*/, std::byte* /*own*/,
                                int64_t /*count*/, DType /*dtype*/, Check /*check*/) {
  throw Error("", name(), " was asked for a sum");
}

void HostBackend::AllToAll(Stream& stream, Parcels sent, Parcels received, Check check) {
  OnHost(stream, All(sent), All(received), [&](std::byte* input, std::byte* output) {
    AllToAllNow({input, sent.bytes}, {output, received.bytes}, check);
  });
}

void HostBackend::OnHost(Stream& stream, std::span<const std::byte> input,
                         std::span<std::byte> output,
                         absl::FunctionRef<void(std::byte*, std::byte*)> call) {
  if (accelerator_) {
    input_.resize(std::max(input_.size(), input.size()));
    stream.Copy({{input.data(), input_.data(), std::ssize(input)}});
  }
  stream.Synchronize();
  if (!accelerator_) return call(const_cast<std::byte*>(input.data()), output.data());
  output_.resize(std::max(output_.size(), output.size()));
  call(input_.data(), output_.data());
  stream.Copy({{output_.data(), output.data(), std::ssize(output)}});
}

}  // namespace freestep::collective
