#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <algorithm>

#include "tests/cuda/fake_machine.h"
#include "tests/gpu/stand_in/device.h"

namespace freestep::stand_in {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

size_t BytesSpanned(const at::Tensor& tensor, int64_t offset) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                          offset);
}

// The same memory as a CPU tensor, once the compute stream has got here.
at::Tensor OnHost(const at::Tensor& tensor, bool writes) {
  if (tensor.device().type() != kType) return tensor;
  fake::Gpu& gpu = fake::Gpu::Current();
  const auto* data = static_cast<const std::byte*>(tensor.const_data_ptr());
  gpu.Compute(nullptr, {{data, static_cast<int64_t>(BytesSpanned(tensor, 0)), writes}}, [] {});
  gpu.Finish(nullptr);
  return at::from_blob(
      tensor.data_ptr(), tensor.sizes(), tensor.strides(), [storage = tensor.storage()](void*) {},
      at::dtype(tensor.dtype()));
}

at::Tensor EmptyStrided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                        std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                        std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::DeviceGuard guard(device.value_or(kType));
  return at::detail::empty_strided_generic(sizes, strides, &Allocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor Empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(device.value_or(kType));
  return at::detail::empty_generic(sizes, &Allocator(), kKeys, c10::dtype_or_default(dtype),
                                   format);
}

at::Tensor CopyFrom(const at::Tensor& from, const at::Tensor& to, bool /*non_blocking*/) {
  OnHost(to, true).copy_(OnHost(from, false));
  return to;
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the signature is torch's
const at::Tensor& Resize(const at::Tensor& self, c10::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> /*format*/) {
  if (self.sizes() == sizes) return self;
  self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const size_t bytes = BytesSpanned(self, self.storage_offset());
  c10::StorageImpl& storage = *self.storage().unsafeGetStorageImpl();
  if (bytes <= storage.nbytes()) return self;
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard guard(self.device());
  c10::DataPtr larger = Allocator().allocate(bytes);
  Allocator().copy_data(larger.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(bytes);
  return self;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

at::Tensor CopyFromAndResize(const at::Tensor& from, const at::Tensor& to) {
  return CopyFrom(from, to.resize_(from.sizes()), false);
}

at::Tensor& SetStorage(at::Tensor& self, c10::Storage storage, int64_t offset,
                       c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  TORCH_CHECK(storage.device() == self.device(), "a storage of ", storage.device(),
              " was given to a tensor of ", self.device());
  const c10::DimVector contiguous = c10::contiguous_strides(sizes);
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides.empty() ? contiguous : strides,
                                                    offset);
  return self;
}

at::Tensor& SetWholeStorage(at::Tensor& self, const c10::Storage& storage) {
  return SetStorage(self, storage, 0, static_cast<int64_t>(storage.nbytes() / self.itemsize()), {});
}

at::Tensor& SetTensor(at::Tensor& self, const at::Tensor& other) {
  return SetStorage(self, other.storage(), other.storage_offset(), other.sizes(), other.strides());
}

at::Tensor& SetEmpty(at::Tensor& self) { return SetTensor(self, self.new_empty(0)); }

// Calls `visit` with each tensor among the arguments, and puts its result in that tensor's place.
template <class Visit>
c10::IValue MapTensors(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) return visit(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index) {
    list.set(index, MapTensors(list.get(index), visit));
  }
  return list;
}

void Fallback(const c10::OperatorHandle& op, c10::Stack* stack) {
  const std::string& name = op.schema().name();
  std::optional<c10::Device> device;
  const auto check = [&](const at::Tensor& tensor) {
    // CUDA takes scalars and indices from the CPU, and nothing else.
    if (tensor.is_cpu() &&
        (tensor.dim() == 0 || name == "aten::index" || name == "aten::_index_put_impl_")) {
      return tensor;
    }
    TORCH_CHECK(device.value_or(tensor.device()) == tensor.device(), name,
                ": expected all tensors to be on the same device, but found ", tensor.device(),
                " and another");
    device = tensor.device();
    return tensor;
  };
  for (const c10::IValue& value : torch::jit::last(stack, op.schema().arguments().size())) {
    MapTensors(value, check);
  }
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

void Collective(const c10::OperatorHandle& op, c10::Stack* stack) {
  for (auto value = stack->end() - std::ssize(op.schema().arguments()); value != stack->end();
       ++value) {
    *value = MapTensors(*value, [](const at::Tensor& tensor) { return OnHost(tensor, false); });
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<Fallback>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", Empty);
  library.impl("empty_strided", EmptyStrided);
  library.impl("_copy_from", CopyFrom);
  library.impl("_copy_from_and_resize", CopyFromAndResize);
  library.impl("resize_", Resize);
  library.impl("set_", SetEmpty);
  library.impl(
      "set_.source_Storage",
      [](at::Tensor& self,
         c10::Storage storage) -> at::Tensor& {  // NOLINT(performance-unnecessary-value-param)
        return SetWholeStorage(self, storage);
      });
  library.impl("set_.source_Storage_storage_offset", SetStorage);
  library.impl("set_.source_Tensor", SetTensor);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view", at::native::view);
  library.impl("record_stream", [](at::Tensor&, c10::Stream) {});
  // These would otherwise ask the device for kernels of its own.
  for (const char* name : {"convolution", "convolution_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<Fallback>());
  }
}

// So that Module.to keeps its parameters, as it does for CUDA.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type",
               [](const at::Tensor&, const at::Tensor&) { return true; });
}

TORCH_LIBRARY_IMPL(c10d, PrivateUse1, library) {
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (op.getNamespace() != "c10d") continue;
    library.impl(c10::toString(op).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<Collective>());
  }
}

}  // namespace
}  // namespace freestep::stand_in
