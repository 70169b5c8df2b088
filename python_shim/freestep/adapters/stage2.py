"""DeepSpeedZeroOptimizer on freestep."""

import functools
import itertools
import weakref
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from deepspeed.runtime.zero import stage_1_and_2 as stock
from torch import nn

from freestep.adapters.layout import Layout
from freestep.adapters.optimizer import Optimizer
from freestep.native import native


def _refuse_to_save(*_: Any) -> None:
    raise RuntimeError(
        "freestep: the job failed while the ranks exchanged the weights of a step, so this rank has only some of them. "
        "Resume from the last checkpoint."
    )


class Stage2Optimizer(Optimizer, stock.DeepSpeedZeroOptimizer):
    def __init__(self, runtime: native.Runtime, name: str, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        self._runtime, self._name, self._module = runtime, name, module
        super().__init__(*args, **kwargs)
        self._weights = [native.FlatWeights(runtime, flat, name) for flat in self.bit16_groups_flat]
        for group, params in enumerate(self.round_robin_bit16_groups):
            for param, offset in zip(params, self.round_robin_bit16_offsets[group], strict=True):
                # Weakly, or a model would keep its optimizer alive after `destroy`.
                at: tuple[Any, ...] = weakref.proxy(self), param, group, offset
                param.get_full_hp_grad = functools.partial(Stage2Optimizer._get_full_grad, *at)
                param.set_full_hp_grad = functools.partial(Stage2Optimizer._set_full_grad, *at)

    def flatten_dense_tensors_aligned(self, tensors: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        """A group of one would be a view of that parameter, whose storage may hold other tensors."""
        flat = super().flatten_dense_tensors_aligned(tensors, *args, **kwargs)
        return flat.clone() if len(tensors) == 1 else flat

    def create_gradient_handling_hooks(self) -> None:
        trainable = list(itertools.chain.from_iterable(self.bit16_groups))
        params = {id(param): param for param in (*self._module.parameters(), *trainable)}.values()
        layout = Layout(self._module, params, trainable)
        groups = [
            native.FlatGroup(layout.indices(group), offsets, partition)
            for group, offsets, partition in zip(
                self.round_robin_bit16_groups, self.round_robin_bit16_offsets, self.partition_size, strict=True
            )
        ]
        scale = 1 / dist.get_world_size() if self.gradient_average else 1
        self.gradients = native.GradientSink.flat(
            self._runtime, layout.native, groups, self.reduce_bucket_size, scale, self.fp32_only, self._name
        )
        for index, param in zip(layout.indices(trainable), trainable, strict=True):
            take = functools.partial(self.gradients.take_from, index)
            self._grad_acc_hooks.append(param.register_post_accumulate_grad_hook(take))

    def step(self, closure: Any = None) -> None:
        for group, flat in enumerate(self.gradients.settle().split(self.partition_size)):
            self.averaged_gradients[group] = stock.GradPartitionBufferGroup([flat], flat)
        with mock.patch.object(stock, "all_gather_dp_groups", self._publish):
            super().step(closure)
        self.gradients.clear()

    def _publish(self, **_: Any) -> None:
        try:
            for weights in self._weights:
                weights.publish()
        except BaseException:
            self._module.register_state_dict_pre_hook(_refuse_to_save)
            raise

    # Behind deepspeed.utils.safe_get_full_grad and safe_set_full_grad.

    def _get_full_grad(self, param: torch.Tensor, group: int, offset: int) -> torch.Tensor:
        full = param.new_zeros(param.numel(), dtype=torch.float32)
        owned, of_full = self._overlap(full, group, offset)
        of_full.copy_(owned)
        dist.all_reduce(full)
        return full.view(param.shape)

    def _set_full_grad(self, param: torch.Tensor, group: int, offset: int, value: torch.Tensor) -> None:
        owned, of_full = self._overlap(value.detach().reshape(param.numel()), group, offset)
        owned.copy_(of_full)

    def _overlap(self, full: torch.Tensor, group: int, offset: int) -> tuple[torch.Tensor, torch.Tensor]:
        """This rank's part of a gradient that lies at `offset` in its group, and the same part of `full`."""
        flat = self.gradients.settle().split(self.partition_size)[group]
        start = dist.get_rank() * flat.numel() - offset
        of_full = full[max(start, 0) : max(start + flat.numel(), 0)]
        return flat[max(-start, 0) :][: of_full.numel()], of_full
