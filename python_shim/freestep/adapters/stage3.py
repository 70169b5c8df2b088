"""DeepSpeedZeroOptimizer_Stage3 on freestep."""

import contextlib
import itertools
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from freestep.adapters import versions
from freestep.adapters.optimizer import Optimizer
from freestep.adapters.parameter_offload import ParameterOffload
from freestep.native import native
from freestep.runtime import Seat


class Stage3Optimizer(Optimizer, versions.Stage3):
    parameter_offload: ParameterOffload

    def __init__(self, seat: Seat, *args: Any, **kwargs: Any) -> None:
        self._seat = seat
        self._stepping = False
        # Without these, stock allocates no bucket and makes no stream.
        super().__init__(*args, **kwargs | {"contiguous_gradients": False, "overlap_comm": False})

    def initialize_ds_offload(self, **kwargs: Any) -> ParameterOffload:
        return ParameterOffload(self._seat, **kwargs)

    def _create_fp16_partitions_with_defragmentation(self, groups: list[dict[str, Any]]) -> None:
        weights = self.parameter_offload
        weights.claim([param for group in groups for param in group["params"]])
        # Offloaded shards too go into one buffer a dtype. Stock's other way would pin memory that is never used.
        with mock.patch.object(self, "offload_param", False):
            super()._create_fp16_partitions_with_defragmentation(groups)
        self._trainable = list(itertools.chain.from_iterable(self.fp16_groups))
        layout = weights.describe(self._trainable)
        options = self._sink_options(1 / self.partition_count, self.offload_optimizer)
        order = layout.indices(self._trainable)
        self.gradients = native.GradientSink.striped(self._seat.runtime, layout.native, order, options)
        buffers = self.shard_buffers()
        runs = {dtype: [p for p in self._trainable if p.ds_tensor.dtype == dtype] for dtype in buffers}
        # The step writes the shards through these buffers, so they move too. Meanwhile they must hold no memory.
        self.fp16_partitioned_groups_flat.clear()
        for buffer in buffers.values():
            buffer.set_()
        weights.adopt(list(runs.values()), self.gradients)
        for dtype, run in runs.items():
            buffers[dtype].set_(run[0].ds_tensor.untyped_storage())
        self._set_fp16_partitioned_groups_flat()

    def _setup_for_real_optimizer(self) -> None:
        self.set_up_without_gradients()
        for master in self.fp32_partitioned_groups_flat:
            master.grad = None

    def create_reduce_and_remove_grad_hooks(self) -> None:
        """The sharded model takes the gradients."""

    def _fill_missing_grad_partitions(self) -> None:
        """The sums start from zero."""

    def _unflatten_partitioned_parameters(self, sub_group_id: int) -> None:
        """The shards are views of the flat buffer already."""

    def _prepare_sub_group(self, sub_group_id: int, *_: Any) -> None:
        """Stock also records a stream on the sums, which torch's cudaMallocAsync back end rejects as not its own."""
        master = self.fp32_partitioned_groups_flat[sub_group_id]
        master.grad = self.averaged_gradients[sub_group_id][0].to(master)

    def _release_sub_group(self, sub_group_id: int, *_: Any) -> None:
        self.fp32_partitioned_groups_flat[sub_group_id].grad = None

    def _apply_all_deferred_grad_scales(self) -> None:
        """No gradient outlives its step."""

    def complete_grad_norm_calculation_for_cpu_offload(self, params: list[Any]) -> torch.Tensor:
        return self._offloaded_norm(params, self.fp16_groups)

    def step(self, closure: Any = None) -> None:
        partition = self.gradients.settle()
        self.show_gradients(partition)
        self.averaged_gradients = {i: [flat] for i, flat in enumerate(self._by_sub_group(partition))}
        self._stepping = True
        try:
            with self.parameter_offload.writing(self._trainable, "the weight update", stale_graphs=True):
                super().step(closure)
                self.gradients.clear()
        finally:
            self._stepping = False
            self.averaged_gradients = {}
            self.show_gradients(None)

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

    def get_local_fp32_grad_for_param(self, param: Any) -> Any:
        if not param.requires_grad:
            return None
        group, offset, numel = self.grad_position[self.get_param_id(param)]
        return self._by_sub_group(self.gradients.settle())[group].narrow(0, offset, numel)

    def set_local_grad_for_param(self, value: torch.Tensor, param: Any) -> None:
        if (own := self.get_local_fp32_grad_for_param(param)) is not None:
            own.copy_(value.detach().reshape(own.shape))

    def get_fp32_grad_for_param(self, param: Any) -> Any:
        own = self.get_local_fp32_grad_for_param(param)
        return own if own is None else self._fp32_state_allgather(param, own.to(param.device))

    def set_fp32_grad_for_param(self, value: torch.Tensor, param: Any) -> None:
        padded = torch.nn.functional.pad(value.reshape(param.ds_numel), (0, param.padding_size()))
        self.set_local_grad_for_param(padded.chunk(self.partition_count)[dist.get_rank()], param)

    def get_fp32_grad_partitions(self) -> dict[int, dict[int, torch.Tensor]]:
        own = self.get_local_fp32_grad_for_param
        return {index: dict(enumerate(map(own, group))) for index, group in enumerate(self.fp16_groups)}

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
        """An fp32 model's master weights may be its shards."""
        if optim_state_key is None and param.requires_grad:
            group = self.grad_position[self.get_param_id(param)][0]
            if self.fp32_partitioned_groups_flat[group] is self.fp16_partitioned_groups_flat[group]:
                return self.parameter_offload.writing([param], "a write to master weights")
        return contextlib.nullcontext()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with self.parameter_offload.loading():
            super().load_state_dict(*args, **kwargs)
