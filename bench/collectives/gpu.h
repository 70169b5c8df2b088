// All that needs CUDA or NCCL. A build without them has no GPUs.
#pragma once

#include <memory>
#include <string>

#include "bench/collectives/contender.h"
#include "bench/collectives/job.h"
#include "engine/transport/collective/backend.h"

namespace freestep::bench {

int CountGpus();

class Gpu {
 public:
  static std::unique_ptr<Gpu> Open(int index);

  virtual ~Gpu() = default;
  virtual std::string name() const = 0;
  virtual Device& device() = 0;
  virtual std::shared_ptr<collective::Backend> NewNcclBackend(const Job& job) = 0;
  // Collective.
  virtual std::unique_ptr<Contender> NewRawNccl(Job& job) = 0;
};

}  // namespace freestep::bench
