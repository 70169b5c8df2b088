"""The class that a ZeRO-3 parameter has while it is empty: using the parameter fetches it."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from freestep.native import native

# These never need the weights.
_IDENTITY = frozenset(
    {
        *("dtype", "device", "layout", "itemsize", "element_size", "get_device", "is_floating_point", "is_complex"),
        *("is_cpu", "is_cuda", "is_meta", "is_sparse", "is_quantized", "is_nested", "is_inference", "is_leaf"),
        *("requires_grad", "requires_grad_", "grad", "_grad", "grad_fn", "retains_grad", "_version", "_base"),
        *("register_hook", "register_post_accumulate_grad_hook", "_backward_hooks", "_post_accumulate_grad_hooks"),
        *("__hash__", "__dir__", "__set__", "_has_compatible_shallow_copy_type"),
    }
)
_GEOMETRY = frozenset({"shape", "size", "numel", "nelement", "dim", "ndim", "ndimension", "__len__", "nbytes"})
_POINTERS = frozenset({"data_ptr", "const_data_ptr"})
# Outside a computation these see an empty tensor, as under stock DeepSpeed. Libraries rely on that,
# and `state_dict()` would otherwise gather the whole model.
_EMPTY_AT_REST = _GEOMETRY | _POINTERS | {"data", "detach", "stride", "storage", "untyped_storage", "storage_offset"}
_EMPTY_AT_REST |= {"__repr__", "__deepcopy__", "__reduce_ex__", "__setitem__"}

_MODULE_CALL = torch.nn.Module._call_impl.__code__


def _computing() -> bool:
    if native.computing():
        return True
    # Most modules carry no hooks, and a script may call one of them directly.
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _MODULE_CALL:
        frame = frame.f_back
    return frame is not None


def _name(function: Callable[..., Any]) -> str:
    name: str = getattr(function, "__name__", "")
    if name != "__get__":
        return name
    attribute = function.__self__  # type: ignore[attr-defined]
    return str(getattr(attribute, "fget", attribute).__name__)


def _intercept(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = _name(function)
    out = kwargs.get("out")
    subject = out if out is not None else args[0] if args else kwargs.get("tensor")
    subjects = subject if isinstance(subject, list | tuple) else [subject]
    if any(isinstance(each, EmptyParameter) for each in subjects):
        # A write to a fetched copy would last only until its eviction, and on this rank alone.
        writes = out is not None or (name.endswith("_") and not name.endswith("__"))
        if name in _IDENTITY or ((writes or name in _EMPTY_AT_REST) and not _computing()):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if name in _GEOMETRY and args:
            return function(torch.empty(args[0].ds_shape, dtype=args[0].dtype, device="meta"), *args[1:], **kwargs)
    return native.call_with_weights(function, args, kwargs, name in _POINTERS)


class EmptyParameter:
    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(parameter)(...)`, as in a deep copy, makes an ordinary parameter."""
        return cls.__bases__[-1](*args, **kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _intercept(function, tuple(args), kwargs or {})


@functools.cache
def empty_class(parameter_class: type, **attributes: object) -> type:
    """The class for empty instances of `parameter_class`. While they are empty, `attributes` hide their own."""
    hiding = {name: property(lambda _, value=value: value) for name, value in attributes.items()}  # type: ignore[misc]
    return type(parameter_class.__name__, (EmptyParameter, parameter_class), {"__slots__": (), **hiding})
