"""Checks that the installed DeepSpeed has what the adapters replace or use. If a method that they override is
renamed, stock's own would run in its place, and train on wrong gradients without an error."""

import functools
import pkgutil
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from freestep.config import ConfigError

OLDEST, NEWEST = "0.16.4", "0.20.4"

# For each class, the names that its module's code must have. "a|b" is either.
_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_WATCHED = {_ENGINE: "_take_model_step global_steps micro_steps pipeline_parallelism"}
_REPLACED = {
    _ENGINE: """_configure_zero_optimizer DeepSpeedZeroOptimizer DeepSpeedZeroOptimizer_Stage3 DeepSpeedZeRoOffload
        overlapping_partition_gradients_reduce_epilogue zero_optimization_partition_weights load_module_state_dict
        _backward_prologue_per_tensor|_scale_loss_by_gas""",
    "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3": """initialize_ds_offload parameter_offload
        _create_fp16_partitions_with_defragmentation _set_fp16_partitioned_groups_flat _setup_for_real_optimizer
        create_reduce_and_remove_grad_hooks _unflatten_partitioned_parameters _prepare_sub_group _release_sub_group
        _optimizer_step unscale_and_clip_grads get_grad_norm_direct complete_grad_norm_calculation_for_cpu_offload
        lp_param_buffer|lp_param_buffers grad_partitions_flat_buffer|grad_partitions_flat_buffers averaged_gradients
        fp16_groups fp16_partitioned_groups_flat_numel fp32_partitioned_groups_flat grad_position
        _fp32_state_allgather offload_optimizer offload_param partition_count""",
    "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer": """all_gather_dp_groups averaged_gradients
        create_gradient_handling_hooks|create_reduce_and_remove_grad_hooks _grad_acc_hooks bit16_groups_flat
        round_robin_bit16_groups partition_size params_in_partition single_partition_of_fp32_groups _optimizer_step
        get_grad_norm_direct complete_grad_norm_calculation_for_cpu_offload has_overflow local_overflow cpu_offload
        flatten_dense_tensors_aligned flatten initialize_optimizer_states reset_cpu_buffers""",
    "deepspeed.runtime.zero.parameter_offload:DeepSpeedZeRoOffload": """setup_zero_stage3_hooks forward_hooks
        _register_deepspeed_module persistent_parameters _max_available_parameters_in_numel _prefetch_bucket_sz""",
    "deepspeed.runtime.zero.partition_parameters:Init": """_all_gather _partition all_gather_coalesced ds_tensor
        ds_status ds_shape ds_numel""",
}


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


@functools.cache
def _names_in(module: str) -> frozenset[str]:
    """Decorators hide the code of methods, so it comes from the module's file."""
    loader: Any = sys.modules[module].__loader__
    return frozenset(_names(loader.get_code(module)))


def _missing(seams: dict[str, str]) -> Iterator[str]:
    for path, wanted in seams.items():
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            yield path
            continue
        modules = {base.__module__ for base in owner.__mro__ if base.__module__.startswith("deepspeed.")}
        used = frozenset().union(*map(_names_in, modules))
        yield from (f"{owner.__name__}.{name}" for name in wanted.split() if used.isdisjoint(name.split("|")))


@functools.cache
def check(*, observing: bool) -> None:
    from deepspeed import __version__ as release
    from packaging.version import Version

    advice = f"Install DeepSpeed {OLDEST} to {NEWEST}, or switch freestep off for this job with FREESTEP=0."
    if Version(release).release < Version(OLDEST).release:
        raise ConfigError(f"DeepSpeed {release} is too old. {advice}")
    if missing := [*_missing(_WATCHED), *([] if observing else _missing(_REPLACED))]:
        raise ConfigError(f"cannot take over DeepSpeed {release}, which has no {', '.join(missing)}. {advice}")
