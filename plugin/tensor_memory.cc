#include "plugin/tensor_memory.h"

#include <c10/util/strides.h>

#include <algorithm>
#include <functional>
#include <ranges>
#include <utility>

namespace freestep {
namespace {

template <class Owner>
void Delete(void* owner) {
  delete static_cast<Owner*>(owner);
}

template <class Owner>
c10::Storage OwningStorage(std::byte* data, int64_t bytes, c10::Device device, Owner owner) {
  c10::DataPtr pointer(data, new Owner(std::move(owner)), Delete<Owner>, device);
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), std::move(pointer)};
}

}  // namespace

c10::Storage StorageOf(Lease lease, int64_t bytes, c10::Device device) {
  std::byte* data = lease.buffer.get();
  return OwningStorage(data, bytes, device, std::move(lease));
}

const Lease* FindLease(const at::Tensor& tensor) {
  // The checked accessors throw for fake and wrapped tensors.
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  if (!storage) return nullptr;
  const c10::DataPtr& pointer = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  return pointer.cast_context<Lease>(Delete<Lease>);
}

View View::Of(const at::Tensor& tensor) {
  return {tensor.dtype(), c10::DimVector(tensor.sizes()), c10::DimVector(tensor.strides()),
          tensor.storage_offset()};
}

View View::Contiguous(caffe2::TypeMeta dtype, c10::IntArrayRef sizes, int64_t offset) {
  return {dtype, c10::DimVector(sizes), c10::contiguous_strides(sizes), offset};
}

void View::Assign(const at::Tensor& tensor, c10::Storage storage) const {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_storage_and_dtype(std::move(storage), dtype);
  impl.set_sizes_and_strides(c10::IntArrayRef(sizes), c10::IntArrayRef(strides), offset);
}

at::Tensor View::On(c10::Storage storage) const {
  const c10::DispatchKey key = c10::computeDispatchKey({}, c10::kStrided, storage.device());
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), key, dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(sizes),
                                                      c10::IntArrayRef(strides), offset);
  return tensor;
}

at::Tensor FlatTensor(Buffer buffer, caffe2::TypeMeta dtype, int64_t numel, c10::Device device) {
  std::byte* data = buffer.get();
  const int64_t bytes = numel * static_cast<int64_t>(dtype.itemsize());
  return View::Contiguous(dtype, numel, 0)
      .On(OwningStorage(data, bytes, device, std::move(buffer)));
}

int64_t NumelOf(at::TensorList tensors) {
  return std::ranges::fold_left(tensors | std::views::transform(&at::Tensor::numel), int64_t{0},
                                std::plus());
}

std::vector<at::Tensor> Concatenate(at::TensorList parts, const at::Tensor& flat) {
  std::vector<at::Tensor> copies;
  for (int64_t offset = 0; const at::Tensor& part : parts) {
    copies.push_back(flat.narrow(0, offset, part.numel()).view(part.sizes()).copy_(part.detach()));
    offset += part.numel();
  }
  return copies;
}

Buffer BufferOf(const at::Tensor& tensor) {
  return {std::make_shared<c10::Storage>(tensor.storage()),
          static_cast<std::byte*>(tensor.data_ptr())};
}

}  // namespace freestep
