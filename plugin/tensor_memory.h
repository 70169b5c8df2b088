// Tensors over the engine's buffers.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "engine/device/device.h"
#include "engine/layout/units.h"

namespace freestep {

class ShardedModel;

// What a storage of weights keeps alive. Since it holds a copy of the buffer, the coordinator sees
// any tensor or view that is still around as a live reference to the unit.
struct Lease {
  Buffer buffer;
  std::weak_ptr<ShardedModel> model;  // empty for a parameter gathered on its own
  UnitId unit = 0;
};

c10::Storage StorageOf(Lease lease, int64_t bytes, c10::Device device);

// Null unless `tensor` views a storage from StorageOf.
const Lease* FindLease(const at::Tensor& tensor);

// A tensor's geometry, apart from its memory.
struct View {
  caffe2::TypeMeta dtype;
  c10::DimVector sizes;
  c10::DimVector strides;
  int64_t offset = 0;  // in elements

  static View Of(const at::Tensor& tensor);
  static View Contiguous(caffe2::TypeMeta dtype, c10::IntArrayRef sizes, int64_t offset);

  // Points `tensor` at `storage`, and leaves its identity and its autograd state alone.
  void Assign(const at::Tensor& tensor, c10::Storage storage) const;
  at::Tensor On(c10::Storage storage) const;
};

// A one-dimensional tensor with a storage of exactly its own size, since torch.save writes
// storages.
at::Tensor FlatTensor(Buffer buffer, caffe2::TypeMeta dtype, int64_t numel, c10::Device device);

int64_t NumelOf(at::TensorList tensors);

// Copies `parts`, from any device, back to back into `flat`. Returns a view of each copy.
std::vector<at::Tensor> Concatenate(at::TensorList parts, const at::Tensor& flat);

// Zero for an inference tensor, which counts no changes.
inline uint32_t VersionOf(const c10::VariableVersion& counter) {
  return counter.enabled() ? counter.current_version() : 0;
}

// The memory of `tensor`, which lives as long as the result.
Buffer BufferOf(const at::Tensor& tensor);

}  // namespace freestep
