#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "engine/device/device.h"

namespace freestep::collective {

// A library of collectives. All ranks make the same calls in one order, each from one thread at a
// time. A call is ordered on `stream`, and may block until the other ranks make theirs. Failures
// throw Error, and leave it unusable.
class Backend {
 public:
  // A call that blocks does this at least every tenth of a second. It throws to end the wait.
  using Check = absl::FunctionRef<void()>;
  // Gives every rank the messages of all, by rank.
  using Exchange = absl::FunctionRef<std::vector<std::string>(const std::string&)>;

  // One side of an all-to-all: so many bytes for each rank, back to back.
  struct Parcels {
    std::byte* data;
    std::span<const int64_t> bytes;
  };

  virtual ~Backend() = default;

  virtual std::string name() const = 0;
  // Comes first.
  virtual void Connect(Exchange /*exchange*/, Check /*check*/) {}

  // If true, a call that has thrown may touch its memory at any later time.
  virtual bool outlives_failure() const { return false; }
  // What ReduceScatter multiplies the sum by; or nothing if it cannot sum this type.
  virtual std::optional<float> SumFactor(DType dtype) const = 0;

  // `own` has `bytes`, and may be this rank's part of `all`.
  virtual void AllGather(Stream& stream, const std::byte* own, std::byte* all, int64_t bytes,
                         Check check) = 0;
  // `own` gets `count` elements.
  virtual void ReduceScatter(Stream& stream, const std::byte* all, std::byte* own, int64_t count,
                             DType dtype, Check check) = 0;
  // A rank's parcel for itself need not arrive.
  virtual void AllToAll(Stream& stream, Parcels sent, Parcels received, Check check) = 0;

  // These two are thread-safe. The first throws if work that has been launched has failed.
  virtual void CheckHealth() {}
  // Ends such work, whatever it leaves in memory.
  virtual void Abort() {}
};

}  // namespace freestep::collective
