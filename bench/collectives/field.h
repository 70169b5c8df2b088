#pragma once

#include <memory>
#include <string>
#include <vector>

#include "bench/collectives/contender.h"
#include "bench/collectives/gpu.h"
#include "bench/collectives/job.h"
#include "engine/device/host_device.h"

namespace freestep::bench {

// The contenders that were asked for and can run here, and their devices.
class Field {
 public:
  // Collective. Throws Error if one that was asked for by name cannot run.
  Field(const Options& options, Job& job);

  const std::vector<std::unique_ptr<Contender>>& contenders() const { return contenders_; }
  // What the ranks run on, and what was left out and why.
  const std::vector<std::string>& remarks() const { return remarks_; }

 private:
  bool Admits(const std::string& name, const char* obstacle);
  void AddPeer(Job& job, Device& device);
  void AddCollective(const std::string& name, Job& job, Device& device,
                     std::shared_ptr<collective::Backend> backend);

  const Options& options_;
  std::unique_ptr<Gpu> gpu_;
  ThreadScheduler scheduler_;
  HostDevice host_;
  std::vector<std::unique_ptr<Contender>> contenders_;
  std::vector<std::string> remarks_;
};

}  // namespace freestep::bench
