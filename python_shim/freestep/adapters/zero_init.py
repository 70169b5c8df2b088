"""deepspeed.zero.Init, whose methods gather and partition a parameter for the rest of its life.

`GatheredParameters`, `param.all_gather()` and `param.partition()` all end here. Parameters that no
freestep engine has adopted keep stock's collectives.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from deepspeed.runtime.zero.partition_parameters import Init, ZeroParamStatus

from freestep.adapters import versions
from freestep.native import native


class _Finished:
    """The handle of a gather that has nothing left to wait for."""

    def wait(self, **_: Any) -> None:
        pass


def _get_status(tensor: torch.Tensor) -> Any:
    """Under stock, `ctx.saved_tensors` has the parameter itself, and fused losses ask it whether it needs a gather.

    Here it has a plain tensor that is whole.
    """
    if "ds_status" in tensor.__dict__:
        return tensor.__dict__["ds_status"]
    if isinstance(tensor, torch.nn.Parameter) or not native.views_weights(tensor):
        raise AttributeError("ds_status")
    return ZeroParamStatus.AVAILABLE


def _set_status(tensor: torch.Tensor, status: Any) -> None:
    tensor.__dict__["ds_status"] = status


def _split(params: Iterable[Any]) -> tuple[dict[native.ShardedModel, list[int]], list[Any]]:
    ours, others = defaultdict(list), []
    for param in params:
        if found := native.find(param):
            ours[found[0]].append(found[1])
        else:
            others.append(param)
    return ours, others


def all_gather_coalesced(params: list[Any], *_: Any, **__: Any) -> _Finished:
    if params:
        params[0].all_gather(params)
    return _Finished()


@functools.cache
def install() -> None:
    stock_all_gather, stock_partition = Init._all_gather, Init._partition

    def all_gather(self: Any, param_list: list[Any], async_op: bool = False, hierarchy: Any = None) -> Any:
        ours, others = _split(param_list)
        for model, indices in ours.items():
            model.gather(indices)
        return stock_all_gather(self, others, async_op=async_op, hierarchy=hierarchy)

    def partition(
        self: Any, param_list: list[Any], force: bool = False, has_been_updated: bool = False, free_data: bool = True
    ) -> None:
        ours, others = _split(param_list)
        for model, indices in ours.items():
            model.partition(indices, has_been_updated)
        stock_partition(self, others, force, has_been_updated, free_data)

    Init._all_gather, Init._partition = all_gather, partition
    torch.Tensor.ds_status = property(_get_status, _set_status)  # type: ignore[attr-defined]


def restore_linear() -> None:
    """Init replaces F.linear with a slow autograd.Function, only to keep weights out of the graph.

    Saved-tensor hooks do that for freestep's engines. A stock ZeRO-3 engine in the process still needs it.
    """
    if torch.nn.functional.linear is zero3_linear_wrap and not parameter_offload.FWD_MODULE_STACK:
        torch.nn.functional.linear = versions.linear_before_zero_init()
