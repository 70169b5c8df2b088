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

from freestep.adapters import versions
from freestep.adapters.layout import Layout
from freestep.adapters.optimizer import Optimizer
from freestep.native import native
from freestep.runtime import Seat


def _refuse_to_save(*_: Any) -> None:
    raise RuntimeError(
        "freestep: the job failed while the ranks exchanged the weights of a step, so this rank has only some of them. "
        "Resume from the last checkpoint."
    )


class Stage2Optimizer(Optimizer, versions.Stage2):
    def __init__(self, seat: Seat, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        self._seat, self._module = seat, module
        self._weights: list[native.FlatWeights] = []
        with mock.patch.object(self, "flatten_dense_tensors_aligned", self._flatten_weights):
            super().__init__(*args, **kwargs)
        # With this, stock would allocate a bucket.
        self.contiguous_gradients = False
        self._drop_master_gradients()
        for group, (params, offsets) in enumerate(zip(self.round_robin_bit16_groups, self.offsets, strict=True)):
            for param, offset in zip(params, offsets, strict=True):
                # Weakly, or a model would keep its optimizer alive after `destroy`.
                at: tuple[Any, ...] = weakref.proxy(self), param, group, offset
                param.get_full_hp_grad = functools.partial(Stage2Optimizer._get_full_grad, *at)
                param.set_full_hp_grad = functools.partial(Stage2Optimizer._set_full_grad, *at)

    def _flatten_weights(self, *args: Any, **kwargs: Any) -> Any:
        """Stock pads a group, and freestep concatenates it."""

        def concatenate(parts: list[torch.Tensor]) -> torch.Tensor:
            self._weights.append(native.FlatWeights(self._seat.runtime, parts, self._seat.name))
            return self._weights[-1].flat

        with mock.patch.object(self, "flatten", concatenate):
            return super().flatten_dense_tensors_aligned(*args, **kwargs)

    def initialize_optimizer_states(self) -> None:
        """Without the gradient that stock would allocate for each group."""
        with mock.patch.object(self, "bit16_groups", []):
            super().initialize_optimizer_states()

    def create_gradient_handling_hooks(self) -> None:
        trainable = list(itertools.chain.from_iterable(self.bit16_groups))
        params = {id(param): param for param in (*self._module.parameters(), *trainable)}.values()
        layout = Layout(self._module, params, trainable)
        groups = [
            native.FlatGroup(layout.indices(group), offsets, partition)
            for group, offsets, partition in zip(
                self.round_robin_bit16_groups, self.offsets, self.partition_sizes, strict=True
            )
        ]
        options = self._sink_options(1 / dist.get_world_size() if self.gradient_average else 1, self.cpu_offload)
        self.gradients = native.GradientSink.flat(self._seat.runtime, layout.native, groups, options)
        for index, param in zip(layout.indices(trainable), trainable, strict=True):
            take = functools.partial(self.gradients.take_from, index)
            self._grad_acc_hooks.append(param.register_post_accumulate_grad_hook(take))

    def step(self, closure: Any = None) -> None:
        for group, flat in enumerate(self.gradients.settle().split(self.partition_sizes)):
            self.averaged_gradients[group] = versions.gradient_list(flat)
            if self.cpu_offload:
                master = self.single_partition_of_fp32_groups[group]
                master.grad = flat.to(master.dtype)
        with mock.patch.object(stock, "all_gather_dp_groups", self._publish):
            super().step(closure)
        self._drop_master_gradients()
        self.gradients.clear()

    def _drop_master_gradients(self) -> None:
        for group, master in enumerate(self.single_partition_of_fp32_groups):
            master.grad = self.averaged_gradients[group] = None

    def _get_offload_gradient_dict(self) -> None:
        """It would hold views of gradients that exist only during a step."""

    def has_overflow(self, *args: Any, **kwargs: Any) -> Any:
        if self.cpu_offload:
            self.local_overflow = not self.gradients.settle().sum().isfinite()
        return super().has_overflow(*args, **kwargs)

    def complete_grad_norm_calculation_for_cpu_offload(self, params: list[Any]) -> torch.Tensor:
        return self._offloaded_norm(params, self.params_in_partition)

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
        flat = self.gradients.settle().split(self.partition_sizes)[group]
        start = dist.get_rank() * flat.numel() - offset
        of_full = full[max(start, 0) : max(start + flat.numel(), 0)]
        return flat[max(-start, 0) :][: of_full.numel()], of_full
