"""The ways of training one model that the benchmark compares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import freestep
from bench.workloads import Workload

PEERS = ("stock", "stock-leaf", "fsdp2")
ENGINES = (*PEERS, "freestep", "floor")


@dataclass(frozen=True)
class Trainer:
    forward: nn.Module
    after_micro_batch: Callable[[torch.Tensor], object]  # takes the loss
    after_step: Callable[[], object] = lambda: None


def make_trainer(engine: str, model: nn.Module, work: Workload, width: int) -> Trainer:
    if engine == "floor":
        return Trainer(model, torch.Tensor.backward, model.zero_grad)
    return _fsdp2(model, work) if engine == "fsdp2" else _deepspeed(engine, model, work, width)


def _layers(model: nn.Module) -> list[nn.Module]:
    return [layer for stack in model.modules() if isinstance(stack, nn.ModuleList) for layer in stack]


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=2e-5)


def _fsdp2(model: nn.Module, work: Workload) -> Trainer:
    mesh = init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
    for layer in _layers(model):
        fsdp.fully_shard(layer, mesh=mesh, reshard_after_forward=work.stage == 3)
    fsdp.fully_shard(model, mesh=mesh, reshard_after_forward=False)
    if work.new_tokens:
        fsdp.register_fsdp_forward_method(model, "generate")
    optimizer = _optimizer(model)

    def step() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return Trainer(model, torch.Tensor.backward, step)


def _deepspeed(engine: str, model: nn.Module, work: Workload, width: int) -> Trainer:
    # The Hugging Face Trainer's "auto" sizes, and room for the share of the model that the default has of 7B.
    room = sum(param.numel() for param in model.parameters()) // 7
    sharding = {
        "stage": work.stage,
        "reduce_bucket_size": width**2,
        "stage3_prefetch_bucket_size": width**2 * 9 // 10,
        "stage3_param_persistence_threshold": width * 10,
        "stage3_max_live_parameters": room,
        "stage3_max_reuse_distance": room,
    }
    config: dict[str, Any] = {
        "freestep": {"enabled": engine == "freestep"},
        "zero_optimization": sharding,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": work.micro_batches,
        "gradient_clipping": 0,
        "bf16": {"enabled": next(model.parameters()).dtype == torch.bfloat16},
    }
    if engine == "stock-leaf":
        deepspeed.utils.set_z3_leaf_modules(model, list({type(layer) for layer in _layers(model)}))
    sharded = deepspeed.initialize(model=model, optimizer=_optimizer(model), config=config)[0]
    if freestep.is_active() != (engine == "freestep"):
        raise RuntimeError("the wrong engine is running: unset FREESTEP")

    def learn(loss: torch.Tensor) -> None:
        sharded.backward(loss)
        sharded.step()

    return Trainer(sharded, learn)
