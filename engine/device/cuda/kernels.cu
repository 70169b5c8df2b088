#include "engine/device/cuda/kernel_bodies.h"
#include "engine/device/cuda/kernels.h"

namespace freestep::cuda {

// Two kernels rather than one template, for their names in a profile. Without __grid_constant__,
// each thread would copy the table.
template <int kCapacity>
__global__ void __launch_bounds__(kThreads, 2)
    Gather(const __grid_constant__ Table<kCapacity> table) {
  RunThread<Kernel::kGather>(table, blockIdx.x, gridDim.x, threadIdx.x);
}

template <int kCapacity>
__global__ void __launch_bounds__(kThreads, 2) Add(const __grid_constant__ Table<kCapacity> table) {
  RunThread<Kernel::kAdd>(table, blockIdx.x, gridDim.x, threadIdx.x);
}

template <Kernel kKernel, int kCapacity>
const void* KernelAddress() {
  const auto kernel = kKernel == Kernel::kGather ? Gather<kCapacity> : Add<kCapacity>;
  return reinterpret_cast<const void*>(kernel);
}

template const void* KernelAddress<Kernel::kGather, kShortTable>();
template const void* KernelAddress<Kernel::kGather, kLongTable>();
template const void* KernelAddress<Kernel::kAdd, kShortTable>();
template const void* KernelAddress<Kernel::kAdd, kLongTable>();

}  // namespace freestep::cuda
