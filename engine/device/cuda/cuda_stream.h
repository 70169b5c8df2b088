#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <vector>

#include "engine/device/cuda/framework.h"
#include "engine/device/cuda/kernels.h"
#include "engine/device/device.h"

namespace freestep::cuda {

// Thread-safe. A batch of more than kLongTable operations takes one launch for each such number.
class CudaStream : public Stream {
 public:
  // One of the framework's streams. Its kernels fill the GPU.
  CudaStream(std::shared_ptr<Framework> framework, cudaStream_t stream);
  // A new stream that runs beside the framework's, ahead of them in priority, on `blocks` blocks.
  CudaStream(std::shared_ptr<Framework> framework, int blocks);

  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;
  ~CudaStream() override;

  void Copy(std::vector<CopyOp> ops) override;
  void Add(std::vector<AddOp> ops) override;
  void Zero(std::vector<ZeroOp> ops) override;
  std::shared_ptr<Event> Record() override;
  void WaitFor(std::shared_ptr<Event> event) override;

  cudaStream_t handle() const { return stream_; }

  // Launches every kernel once. A first launch can block all CUDA calls of the process until the
  // GPU is idle, which it never is while a collective waits for another rank.
  void LoadKernels();

 private:
  template <Kernel kKernel, class Op, class ToEntry>
  void LaunchAll(const std::vector<Op>& ops, ToEntry to_entry);
  template <Kernel kKernel, int kCapacity>
  void Launch(const Entry* entries, int count);

  std::shared_ptr<Framework> framework_;
  cudaStream_t stream_ = nullptr;
  int most_blocks_;
  bool owned_;
};

}  // namespace freestep::cuda
