#pragma once

#include <memory>
#include <optional>

#include "engine/device/cuda/cuda_device.h"
#include "tests/cuda/fake_machine.h"
#include "tests/engine/simulator.h"

namespace freestep {

// A simulated rank on the real CUDA back end, over a fake GPU.
class CudaRank : public SimulatedRank {
 public:
  CudaRank(Simulator& simulator, int rank, fake::Gpu& gpu);

  Device& device() override { return *device_; }
  void Compute(const Access& access, WorkQueue::Task kernel) override;
  void Collective() override;

  fake::Gpu& gpu() { return gpu_; }
  std::shared_ptr<cuda::Framework> framework() const;
  // Makes the model compute on the other of its two streams.
  void SwitchStreams();

 private:
  class Framework;

  fake::Gpu& gpu_;
  std::shared_ptr<Framework> framework_;
  std::unique_ptr<cuda::CudaDevice> device_;
};

// A machine on which any fault fails the current test.
class FakeCluster : public Backend {
 public:
  // Without `placement`, the start-up probe chooses.
  FakeCluster(int world, fake::Hardware hardware, std::optional<Placement> placement);

  std::unique_ptr<SimulatedRank> NewRank(Simulator& simulator, int rank) override;
  std::unique_ptr<Transport> Connect(std::shared_ptr<PeerGroup> group,
                                     SimulatedRank& self) override;

  fake::Machine& machine() { return machine_; }

 private:
  fake::Machine machine_;
  std::optional<Placement> placement_;
};

}  // namespace freestep
