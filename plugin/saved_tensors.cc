#include "plugin/saved_tensors.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>

#include <memory>
#include <utility>
#include <variant>

#include "plugin/sharded_model.h"
#include "plugin/tensor_memory.h"

namespace py = pybind11;

namespace freestep {
namespace {

struct Token {
  std::weak_ptr<ShardedModel> model;
  UnitId unit;
  View view;
};

// With hooks in place autograd skips its check for in-place changes, so it is repeated here.
class Saved {
 public:
  Saved(const at::Tensor& original, std::variant<at::Tensor, Token> content)
      : content_(std::move(content)),
        version_(original.unsafeGetTensorImpl()->version_counter()),
        saved_version_(version()) {}

  at::Tensor Restore() const {
    const auto* token = std::get_if<Token>(&content_);
    TORCH_CHECK(version() == saved_version_,
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: ",
                token ? "a weight" : "a tensor", " of shape ",
                token ? token->view.sizes : std::get<at::Tensor>(content_).sizes(),
                " is at version ", version(), "; expected version ", saved_version_, " instead.");
    if (token == nullptr) return std::get<at::Tensor>(content_);
    const std::shared_ptr<ShardedModel> model = token->model.lock();
    TORCH_CHECK(model, "freestep: backward needs the weights of an engine that has been destroyed");
    return token->view.On(model->Fetch(token->unit));
  }

 private:
  uint32_t version() const { return VersionOf(version_); }

  std::variant<at::Tensor, Token> content_;
  c10::VariableVersion version_;
  uint32_t saved_version_;
};

// A capsule costs a fraction of a bound class, and there is one for every saved tensor.
void DeleteSaved(PyObject* capsule) {
  delete static_cast<Saved*>(PyCapsule_GetPointer(capsule, nullptr));
}

py::object Save(const at::Tensor& original, std::variant<at::Tensor, Token> content) {
  return py::capsule(new Saved(original, std::move(content)), nullptr, DeleteSaved);
}

// Without its grad_fn, which would otherwise own itself.
py::object Keep(const at::Tensor& tensor) { return Save(tensor, tensor.tensor_data()); }

PyObject* NewHook(py::object (*hook)(py::handle, py::handle)) {
  return py::cpp_function([hook](py::handle value) { return hook(py::none(), value); })
      .release()
      .ptr();
}

PyObject* PackHook() {
  static PyObject* const hook = NewHook(PackSavedTensor);
  return hook;
}

PyObject* UnpackHook() {
  static PyObject* const hook = NewHook(UnpackSavedTensor);
  return hook;
}

}  // namespace

py::object PackSavedTensor(py::handle next, py::handle tensor) {
  if (!THPVariable_Check(tensor.ptr())) throw py::type_error("only a tensor can be saved");
  const at::Tensor& value = THPVariable_Unpack(tensor.ptr());
  // No weight reaches `next`, whatever its state: recomputation has to save what forward saved.
  if (const Lease* lease = FindLease(value)) {
    const std::shared_ptr<ShardedModel> model = lease->model.lock();
    const bool plain = model && model->IsCurrent(*lease) && !value.is_conj() && !value.is_neg();
    return plain ? Save(value, Token{model, lease->unit, View::Of(value)}) : Keep(value);
  }
  // An autograd.Function can save a parameter that is empty.
  if (const auto found = ShardedModel::Find(value)) {
    const Place& place = found->model->place(found->param);
    const View view = found->model->parameter(found->param).FullView(place.offset);
    return Save(value, Token{found->model, place.unit, view});
  }
  return next.is_none() ? Keep(value) : next(tensor);
}

py::object UnpackSavedTensor(py::handle next, py::handle packed) {
  PyObject* capsule = packed.ptr();
  if (!PyCapsule_CheckExact(capsule) || PyCapsule_GetDestructor(capsule) != DeleteSaved) {
    return next(packed);
  }
  return py::cast(static_cast<const Saved*>(PyCapsule_GetPointer(capsule, nullptr))->Restore());
}

bool PushSavedTensorHooks() {
  using Hooks = at::SavedTensorDefaultHooks;
  if (!c10::GradMode::is_enabled() || !Hooks::is_enabled() ||
      !Hooks::get_tls_state().stack.empty()) {
    return false;
  }
  Hooks::lazy_initialize();
  Hooks::push_hooks({Py_NewRef(PackHook()), getPyInterpreter()},
                    {Py_NewRef(UnpackHook()), getPyInterpreter()});
  return true;
}

void PopSavedTensorHooks() {
  const auto& stack = at::SavedTensorDefaultHooks::get_tls_state().stack;
  if (!stack.empty() && stack.top().first.ptr(getPyInterpreter()) == PackHook()) {
    at::SavedTensorDefaultHooks::pop_hooks();
  }
}

}  // namespace freestep
