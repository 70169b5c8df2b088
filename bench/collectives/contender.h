#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "bench/collectives/workload.h"
#include "engine/device/device.h"
#include "engine/transport/transport.h"

namespace freestep::bench {

// One way to make a workload's transfers. A transfer is between a rank's *own* part of a unit, and
// the *whole* of it.
class Contender {
 public:
  // What Prepare has made.
  struct Memory {
    std::vector<Shape> shapes;    // as it lays them out
    std::vector<std::byte*> own;  // by shape
    DType own_dtype = DType::kFloat32;
  };

  Contender(std::string name, Device& device) : name_(std::move(name)), device_(device) {}
  virtual ~Contender() = default;

  const std::string& name() const { return name_; }
  Device& device() const { return device_; }

  virtual bool Supports(const Workload& /*workload*/) const { return true; }
  // False if its results mean nothing.
  virtual bool communicates() const { return true; }

  // Collective. `workload` lives until Release.
  virtual Memory Prepare(const Workload& workload) = 0;
  virtual void Release() = 0;
  // Collective. All ranks' transfers, and writes to their own parts, are then done.
  virtual void Meet() = 0;

  // Every rank calls it for every transfer. If the rank does not need one, `whole` is zero.
  virtual void Start(size_t transfer, std::byte* whole) = 0;
  // Waits for what this rank has started.
  virtual void Finish() = 0;

 private:
  std::string name_;
  Device& device_;
};

// A library that all ranks call in step, with each unit as one flat buffer. With the default Call,
// it is a plain copy of the whole.
class Raw : public Contender {
 public:
  Raw(std::string name, Device& device, int world)
      : Contender(std::move(name), device), world_(world) {}

  bool communicates() const override { return name() != "copy"; }
  Memory Prepare(const Workload& workload) final;
  void Release() final { own_.clear(); }
  void Meet() final { Finish(); }
  void Start(size_t transfer, std::byte* whole) final;
  void Finish() override { device().compute().Synchronize(); }

 private:
  // `own` has `count` elements.
  virtual void Call(const Workload& workload, std::byte* own, std::byte* whole, int64_t count);

  int world_;
  const Workload* workload_ = nullptr;
  std::vector<Buffer> own_;
};

// freestep's own. `device` outlives it.
std::unique_ptr<Contender> OnTransport(std::string name, Device& device,
                                       std::unique_ptr<Transport> transport);

}  // namespace freestep::bench
