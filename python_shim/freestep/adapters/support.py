"""The DeepSpeed settings that freestep refuses."""

import functools
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.moe.layer import MoE
from deepspeed.runtime.pipe.module import PipelineModule

from freestep import build
from freestep.adapters import versions
from freestep.config import ConfigError
from freestep.native import native


def check(config: Any, arguments: dict[str, Any]) -> None:
    """Raises if the engine that `deepspeed.initialize` is about to make cannot run on freestep."""
    if get_accelerator().device_name() == "cuda" and not build.CUDA:
        raise ConfigError(
            f"this job runs on a GPU, but freestep was built without CUDA, since {build.NO_CUDA_BECAUSE}. "
            + build.REBUILD_WITH_CUDA
        )
    _refuse([*_refused_settings(config), *_refused_arguments(arguments)])


def check_built(engine: Any, optimizer: Any) -> None:
    """Raises for what shows only once the engine has its process groups and its optimizer."""
    refused = []
    if any(group.get("use_muon") for group in getattr(optimizer, "param_groups", ())):
        refused.append("the Muon optimizer")
    if engine.dp_world_size != dist.get_world_size():
        refused.append("a data-parallel group of only some ranks, which an earlier engine's mpu or mesh has set")
    _refuse(refused)


def _refuse(refused: list[str]) -> None:
    if refused:
        raise ConfigError(
            f"not supported yet: {'; '.join(refused)}. Remove it, or switch freestep off for this job with FREESTEP=0."
        )


def _refused_settings(config: Any) -> Iterator[str]:
    raw, stage = config._param_dict, int(config.zero_optimization_stage)
    setting = functools.partial(versions.setting, config)
    zero = functools.partial(versions.setting, config.zero_config)
    settings = {
        f"zero_optimization.stage {stage} (it must be 2 or 3)": stage < 2,
        "zero_optimization.offload_optimizer to nvme": zero("offload_optimizer.device") == "nvme",
        "zero_optimization.offload_optimizer.super_offload": zero("offload_optimizer.super_offload"),
        "zero_optimization.offload_param to nvme": stage == 3 and zero("offload_param.device") == "nvme",
        "zero_optimization.zenflow": zero("zenflow") is not None,
        "zero_optimization.reflow": zero("reflow") is not None,
        "zero_optimization.mics_shard_size": (zero("mics_shard_size") or 0) > 0,
        "zero_optimization.zero_hpz_partition_size": (zero("zero_hpz_partition_size") or 0) > 1,
        "zero_optimization.zero_quantized_weights": zero("zero_quantized_weights"),
        "zero_optimization.zero_quantized_nontrainable_weights": zero("zero_quantized_nontrainable_weights"),
        "zero_optimization.zero_quantized_gradients": zero("zero_quantized_gradients"),
        "optimizer.type Muon": config.optimizer_name == "muon",
        "compile.deepcompile": setting("compile_config.deepcompile"),
        "hybrid_engine": setting("hybrid_engine.enabled"),
        "tensor_parallel.autotp_size": (setting("tensor_parallel_config.autotp_size") or 0) > 1,
        "expert_parallel": setting("expert_parallel_config.enabled"),
        "sequence_parallel_size": raw.get("sequence_parallel_size", 1) > 1,
        "torch_autocast": setting("torch_autocast_enabled"),
        "quantization.torchao": setting("quantization_config.torchao.enabled"),
        "quantization.subchannel": setting("quantization_config.subchannel.enabled"),
        "weight_quantization": setting("weight_quantization_config") is not None,
        # It would move the shards into shared memory of its own.
        "checkpoint.writer.decoupled": ((setting("checkpoint_config") or {}).get("writer") or {}).get("decoupled"),
        "datastates_ckpt": setting("datastates_config.enabled"),
    }
    return (name for name, is_set in settings.items() if is_set)


def _refused_arguments(arguments: dict[str, Any]) -> Iterator[str]:
    model = arguments["model"]
    if (device := get_accelerator().device_name()) not in native.supported_devices():
        yield f"the {device} accelerator"
    if isinstance(model, PipelineModule):
        yield "pipeline parallelism (PipelineModule)"
    elif arguments.get("mpu") is not None:
        yield "model parallelism (the mpu argument)"
    if arguments.get("mesh_device") is not None:
        yield "a device mesh (mesh_param, or data_parallel_size with sequence_parallel_size)"
    if any(isinstance(module, MoE) for module in model.modules()):
        yield "expert parallelism (deepspeed.moe.layer.MoE)"
    for name, parameter in model.named_parameters():
        if dist.get_world_size(getattr(parameter, "ds_process_group", None)) != dist.get_world_size():
            yield f"zero.Init with a data_parallel_group of only some ranks (parameter {name})"
            break
        if getattr(parameter, "nvme_swapper", None) is not None:
            yield f"zero.Init with remote_device nvme (parameter {name})"
            break
