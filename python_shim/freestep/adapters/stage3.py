"""DeepSpeedZeroOptimizer_Stage3 on freestep."""

import contextlib
import itertools
from typing import Any
from unittest import mock

import torch
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

from freestep.adapters.optimizer import Optimizer
from freestep.adapters.parameter_offload import ParameterOffload
from freestep.native import native


class Stage3Optimizer(Optimizer, DeepSpeedZeroOptimizer_Stage3):
    parameter_offload: ParameterOffload

    def __init__(self, runtime: native.Runtime, name: str, *args: Any, **kwargs: Any) -> None:
        self._runtime, self._name = runtime, name
        self._stepping = False
        # Without these, stock allocates no bucket and makes no stream.
        super().__init__(*args, **kwargs | {"contiguous_gradients": False, "overlap_comm": False})

    def initialize_ds_offload(self, **kwargs: Any) -> ParameterOffload:
        return ParameterOffload(self._runtime, self._name, **kwargs)

    def _create_fp16_partitions_with_defragmentation(self, groups: list[dict[str, Any]]) -> None:
        weights = self.parameter_offload
        weights.claim([param for group in groups for param in group["params"]])
        # Offloaded shards too go into one buffer a dtype. Stock's other way would pin memory that is never used.
        with mock.patch.object(self, "offload_param", False):
            super()._create_fp16_partitions_with_defragmentation(groups)
        self._trainable = list(itertools.chain.from_iterable(self.fp16_groups))
        layout = weights.describe(self._trainable)
        self.gradients = native.GradientSink.striped(
            self._runtime,
            layout.native,
            layout.indices(self._trainable),
            self.reduce_bucket_size,
            1 / self.partition_count,
            self.fp32_only,
            self._name,
        )
        runs = {dtype: [p for p in self._trainable if p.ds_tensor.dtype == dtype] for dtype in self.lp_param_buffers}
        # The step writes the shards through these buffers, so they move too. Meanwhile they must hold no memory.
        self.fp16_partitioned_groups_flat.clear()
        for buffer in self.lp_param_buffers.values():
            buffer.set_()
        weights.adopt(list(runs.values()), self.gradients)
        for dtype, run in runs.items():
            self.lp_param_buffers[dtype].set_(run[0].ds_tensor.untyped_storage())
        self._set_fp16_partitioned_groups_flat()

    def _setup_for_real_optimizer(self) -> None:
        super()._setup_for_real_optimizer(allocate_grad_partitions=False)

    def create_reduce_and_remove_grad_hooks(self) -> None:
        """The sharded model takes the gradients."""

    def _fill_missing_grad_partitions(self) -> None:
        """The sums start from zero."""

    def _unflatten_partitioned_parameters(self, sub_group_id: int) -> None:
        """The shards are views of the flat buffer already."""

    def _prepare_fp32_grad_for_sub_group(self, sub_group_id: int) -> None:
        """Stock also records a stream on the sums, which torch's cudaMallocAsync back end rejects as not its own."""
        master = self.fp32_partitioned_groups_flat[sub_group_id]
        master.grad = self.averaged_gradients[sub_group_id][0].to(master.dtype)

    def step(self, closure: Any = None) -> None:
        partition = self.gradients.settle()
        self.grad_partitions_flat_buffers = {partition.dtype: partition}
        self.averaged_gradients = {i: [flat] for i, flat in enumerate(self._by_sub_group(partition))}
        self._stepping = True
        try:
            with self.parameter_offload.writing(self._trainable, "the weight update", stale_graphs=True):
                super().step(closure)
                self.gradients.clear()
        finally:
            self._stepping = False
            self.grad_partitions_flat_buffers, self.averaged_gradients = {}, {}

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As under stock ZeRO-3, this drops what has been accumulated since the last step."""
        if not self._stepping:
            self.gradients.discard()

    def unscale_and_clip_grads(self, sub_group_id: int, total_norm: torch.Tensor) -> None:
        if self.clip_grad > 0 or self.loss_scale != 1:
            super().unscale_and_clip_grads(sub_group_id, total_norm)

    def checkpoint_event_epilogue(self) -> None:
        self.parameter_offload.sharded.bind_persistent()

    def _by_sub_group(self, partition: torch.Tensor) -> tuple[torch.Tensor, ...]:
        flats: tuple[torch.Tensor, ...] = partition.split(self.fp16_partitioned_groups_flat_numel)
        return flats

    # Behind deepspeed.utils.safe_get_* and safe_set_*.

    def _get_fp32_grad_state_partition(self, param: Any, release_swap_buffers: bool) -> tuple[torch.Tensor, int]:
        group, offset, numel = self.grad_position[self.get_param_id(param)]
        return self._by_sub_group(self.gradients.settle())[group].narrow(0, offset, numel), group

    def get_fp32_grad_partitions(self) -> dict[int, dict[int, torch.Tensor]]:
        return {
            i: {j: self._get_fp32_grad_state_partition(param, False)[0] for j, param in enumerate(group)}
            for i, group in enumerate(self.fp16_groups)
        }

    def set_fp32_grad_for_param(self, value: torch.Tensor, param: Any) -> None:
        super().set_fp32_grad_for_param(torch.nn.functional.pad(value.flatten(), (0, param.padding_size())), param)

    def update_fp32_grad_for_param_vectorized(self, update_func: Any, param_list: list[Any]) -> None:
        for param in param_list:
            if param.requires_grad:
                self.set_fp32_grad_for_param(update_func(self.get_fp32_grad_for_param(param), param), param)

    def set_full_hp_param(self, value: torch.Tensor, param: Any, optim_state_key: str | None = None) -> None:
        with self._writing_master(param, optim_state_key):
            super().set_full_hp_param(value, param, optim_state_key)

    def set_local_hp_param(self, value: torch.Tensor, param: Any, optim_state_key: str | None = None) -> None:
        with self._writing_master(param, optim_state_key):
            super().set_local_hp_param(value, param, optim_state_key)

    def _writing_master(self, param: Any, optim_state_key: str | None) -> contextlib.AbstractContextManager[None]:
        """An fp32 model's master weights are its shards."""
        if optim_state_key is None and param.dtype == self.master_weights_and_grads_dtype:
            return self.parameter_offload.writing([param], "a write to master weights")
        return contextlib.nullcontext()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with self.parameter_offload.loading():
            super().load_state_dict(*args, **kwargs)
