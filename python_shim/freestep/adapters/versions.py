"""All that differs between the releases of DeepSpeed. Each difference is told by its effect, not by a number."""

import collections
import contextlib
import functools
import importlib
import inspect
import itertools
import operator
import types
from typing import Any
from unittest import mock

import torch
from deepspeed import comm
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero import partition_parameters, stage3, stage_1_and_2
from torch import nn

# From 0.18.3. Before, only `engine.backward` scales a loss and ends a backward pass.
HOOKS_OUTPUTS = hasattr(DeepSpeedEngine, "_backward_prologue_per_tensor")

# Later releases import this while they make the optimizer, and it must extend the stock class.
with contextlib.suppress(ModuleNotFoundError):
    importlib.import_module("deepspeed.runtime.superoffload.superoffload_stage3")


def setting(config: Any, path: str) -> Any:
    """None if it is not set, or if this release has no such feature."""
    try:
        return operator.attrgetter(path)(config)
    except AttributeError:
        return None


def plain_parameters(module: nn.Module) -> Any:
    """What to put in place of the module's ZeROOrderedDict. 0.16.4 sets an attribute on it in each forward."""
    original = module.__dict__.pop("_original_parameters", None)
    return collections.OrderedDict(module._parameters.items()) if original is None else original


def linear_before_zero_init() -> Any:
    """The first releases keep it where it cannot be reached."""
    return getattr(partition_parameters.Init, "linear_bk", torch._C._nn.linear)


@functools.cache
def finish_gathers_in_order() -> None:
    """Before `initialize`, older releases wait only for the last of several gathers. Gloo's end in any order, so one
    could overwrite what `from_pretrained` has loaded."""
    stock_gather, stock_start = partition_parameters.Init._allgather_params_coalesced, comm.all_gather_into_tensor

    def start(*args: Any, **kwargs: Any) -> Any:
        if (work := stock_start(*args, **kwargs)) is not None:
            work.wait()
        return types.SimpleNamespace(wait=lambda: None)

    def gather(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(comm, "all_gather_into_tensor", start):
            return stock_gather(*args, **kwargs)

    partition_parameters.Init._allgather_params_coalesced = gather


def gradient_list(flat: torch.Tensor) -> Any:
    """An entry of ZeRO-2's `averaged_gradients`."""
    group = getattr(stage_1_and_2, "GradPartitionBufferGroup", None)
    return [flat] if group is None else group([flat], flat)


class Stage2(stage_1_and_2.DeepSpeedZeroOptimizer):
    gradient_average = True

    def create_reduce_and_remove_grad_hooks(self) -> None:
        """Its name in 0.16.4."""
        self.create_gradient_handling_hooks()

    @property
    def partition_sizes(self) -> list[int]:
        return list(map(int, self.partition_size))

    @property
    def offsets(self) -> Any:
        """Of each parameter in its flat group. The releases that do not list them leave no gaps."""
        return getattr(self, "round_robin_bit16_offsets", None) or [
            list(itertools.accumulate((param.numel() for param in params[:-1]), initial=0))
            for params in self.round_robin_bit16_groups
        ]


class Stage3(stage3.DeepSpeedZeroOptimizer_Stage3):
    def shard_buffers(self) -> dict[torch.dtype, Any]:
        """Of the trained shards."""
        return getattr(self, "lp_param_buffers", None) or {self.lp_param_buffer.dtype: self.lp_param_buffer}

    def set_up_without_gradients(self) -> None:
        set_up = super()._setup_for_real_optimizer
        if "allocate_grad_partitions" in inspect.signature(set_up).parameters:
            set_up(allocate_grad_partitions=False)
            return
        set_up()
        self.show_gradients(None)
        self._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition.clear()
        # `destroy` deletes it.
        self._DeepSpeedZeroOptimizer_Stage3__ipg_bucket_flat_buffer = None

    def show_gradients(self, partition: torch.Tensor | None) -> None:
        """To the overflow check."""
        self.grad_partitions_flat_buffer = partition
        self.grad_partitions_flat_buffers = {} if partition is None else {partition.dtype: partition}
