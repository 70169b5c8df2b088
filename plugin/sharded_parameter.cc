#include "plugin/sharded_parameter.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_variable.h>

#include <utility>

namespace py = pybind11;
namespace autograd = torch::autograd;

namespace freestep {
namespace {

void SetClass(py::handle object, py::handle type) {
  static PyObject* const name = PyUnicode_InternFromString("__class__");
  if (PyObject_GenericSetAttr(object.ptr(), name, type.ptr()) != 0) throw py::error_already_set();
}

}  // namespace

// Autograd checks a gradient against the shape that the parameter had when its AccumulateGrad node
// was made. So the node is made once, at full shape, and held. It hands the gradient over rather
// than store it in a parameter that may be empty by then. A pre-hook would not do: torch 2.6
// removes those when a tensor that saved-tensor hooks have unpacked is freed.
class ShardedParameter::GradientHook {
 public:
  GradientHook(const at::Tensor& tensor, GradientHandler handler) {
    // A frozen parameter may be thawed later.
    const bool required = tensor.requires_grad();
    tensor.set_requires_grad(true);
    const Owner stock = autograd::impl::grad_accumulator(tensor);
    tensor.set_requires_grad(required);
    earlier_ = stock;
    // Python sees it as an ordinary AccumulateGrad.
    [[maybe_unused]] static const bool registered = [&] {
      const auto sample = py::reinterpret_steal<py::object>(autograd::functionToPyObject(stock));
      autograd::registerCppFunction(typeid(Take), Py_TYPE(sample.ptr()));
      return true;
    }();
    auto take = std::make_unique<Take>(tensor);
    take->handler = std::move(handler);
    node_ = Owner(std::unique_ptr<autograd::Node>(std::move(take)));
    Attach(tensor);
  }

  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;

  void Attach(const at::Tensor& tensor) const {
    autograd::impl::get_autograd_meta(tensor)->grad_accumulator_ = node_;
  }

  // To the parameter: this node's, and that of a graph from before.
  size_t references() const { return earlier_.expired() ? 1 : 2; }

  ~GradientHook() { static_cast<Take&>(*node_).handler = nullptr; }

 private:
  using Owner = decltype(autograd::impl::grad_accumulator(at::Tensor()));

  struct Take : autograd::AccumulateGrad {
    using AccumulateGrad::AccumulateGrad;

    std::string name() const override { return "torch::autograd::AccumulateGrad"; }

    autograd::variable_list apply(autograd::variable_list&& gradients) override {
      if (!handler) return AccumulateGrad::apply(std::move(gradients));
      if (gradients[0].defined()) handler(gradients[0]);
      return {};
    }

    GradientHandler handler;
  };

  Owner node_;
  decltype(autograd::AutogradMeta::grad_accumulator_) earlier_{Owner()};
};

ShardedParameter::ShardedParameter(py::object object, py::object empty_class,
                                   const std::vector<int64_t>& shape, GradientHandler on_gradient)
    : object_(std::move(object)),
      bound_class_(py::type::of(object_)),
      empty_class_(std::move(empty_class)),
      tensor_(py::cast<at::Tensor>(object_)),
      full_(View::Contiguous(tensor_.dtype(), shape, 0)),
      empty_(View::Of(tensor_)),
      no_storage_(tensor_.storage()) {
  if (tensor_.is_floating_point() && !tensor_.is_inference()) {
    full_.Assign(tensor_, no_storage_);
    gradient_hook_ = std::make_unique<GradientHook>(tensor_, std::move(on_gradient));
    empty_.Assign(tensor_, no_storage_);
  }
  SetClass(object_, empty_class_);
}

ShardedParameter::~ShardedParameter() {
  try {
    Unbind();
    SetClass(object_, bound_class_);
  } catch (const std::exception& error) {
    TORCH_WARN("freestep: a parameter could not be restored: ", error.what());
  }
}

View ShardedParameter::FullView(int64_t offset) const {
  View view = full_;
  view.offset = offset / static_cast<int64_t>(view.dtype.itemsize());
  return view;
}

void ShardedParameter::Bind(c10::Storage storage, int64_t offset) {
  TORCH_CHECK(tensor_.dtype() == full_.dtype, "freestep: a parameter was converted to ",
              tensor_.toString(),
              " after it was sharded. Convert the model before deepspeed.initialize.");
  ReturnToDevice();
  FullView(offset).Assign(tensor_, std::move(storage));
  if (!std::exchange(bound_, true)) SetClass(object_, bound_class_);
  KeepGradientHook();
}

void ShardedParameter::KeepGradientHook() {
  if (gradient_hook_ && bound_) gradient_hook_->Attach(tensor_);
}

// Module.cpu() has moved a mere copy. A new storage alone would leave the tensor the CPU's kernels.
void ShardedParameter::ReturnToDevice() {
  if (tensor_.device() != no_storage_.device()) tensor_.set_data(empty_.On(no_storage_));
}

void ShardedParameter::Unbind() {
  ReturnToDevice();
  empty_.Assign(tensor_, no_storage_);
  if (std::exchange(bound_, false)) SetClass(object_, empty_class_);
}

bool ShardedParameter::Referenced() const {
  // The Python object and `tensor_`.
  return tensor_.use_count() > 2 + (gradient_hook_ ? gradient_hook_->references() : 0);
}

}  // namespace freestep
