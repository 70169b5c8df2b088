"""The ways of training one model that the benchmark compares."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import accelerate
import deepspeed
import torch
import torch.distributed as dist
import transformers
from deepspeed.ops.adam import DeepSpeedCPUAdam
from torch import nn
from torch.distributed import checkpoint, fsdp
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh

import freestep
from bench.models import Experts, Sample
from bench.workloads import Workload

PEERS = ("stock", "stock-leaf", "fsdp2")
ENGINES = (*PEERS, "freestep", "floor")

Steps = Sequence[Sequence[Sample]]  # this rank's samples of each


class Floor:
    """The unsharded model, with no communication and no optimizer. The other engines extend it."""

    def __init__(self, model: Any, work: Workload) -> None:
        self.model, self.work = model, work

    def run(self, steps: Steps, tick: Callable[[], None]) -> None:
        """Calls `tick` before the first step, and after each."""
        tick()
        for samples in steps:
            if tokens := self.work.new_tokens:
                ids = samples[0]["input_ids"]
                self.model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens, use_cache=True)
            else:
                self._train(samples)
            tick()

    def _train(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            self.model(**sample).loss.backward()
        self._update()
        self.model.zero_grad()

    def _update(self) -> None:
        pass

    def save(self, folder: Path) -> None:
        torch.save(self.model.state_dict(), folder / str(dist.get_rank()))

    def load(self, folder: Path) -> None:
        self.model.load_state_dict(torch.load(folder / str(dist.get_rank())))


class Fsdp2(Floor):
    def __init__(self, model: Any, work: Workload) -> None:
        super().__init__(model, work)
        device = model.device.type
        options: dict[str, Any] = {"mesh": init_device_mesh(device, (dist.get_world_size(),))}
        if work.offload:
            options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=device != "cpu")
        for layer in _layers(model):
            fsdp.fully_shard(layer, reshard_after_forward=work.stage == 3, **options)
        fsdp.fully_shard(model, reshard_after_forward=False, **options)
        if work.new_tokens:
            fsdp.register_fsdp_forward_method(model, "generate")
        self._optimizer = _adam(model)

    def _update(self) -> None:
        self._optimizer.step()

    def _state(self) -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), state_dict.get_state_dict(self.model, self._optimizer), strict=True))

    def save(self, folder: Path) -> None:
        checkpoint.state_dict_saver.save(self._state(), checkpoint_id=folder)

    def load(self, folder: Path) -> None:
        state = self._state()
        checkpoint.state_dict_loader.load(state, checkpoint_id=folder)
        state_dict.set_state_dict(
            self.model, self._optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )


class DeepSpeed(Floor):
    def __init__(self, model: Any, work: Workload, config: dict[str, Any]) -> None:
        super().__init__(model, work)
        optimizer = DeepSpeedCPUAdam(_trainable(model), lr=2e-5) if work.offload else _adam(model)
        self.engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        _check_switch(config)

    def _train(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            self.engine.backward(self.engine(**sample).loss)
            self.engine.step()

    def save(self, folder: Path) -> None:
        self.engine.save_checkpoint(folder)

    def load(self, folder: Path) -> None:
        self.engine.load_checkpoint(folder)


class ThroughTrainer(Floor):
    def __init__(self, model: Any, work: Workload, config: dict[str, Any]) -> None:
        super().__init__(model, work)
        self._config = config

    def run(self, steps: Steps, tick: Callable[[], None]) -> None:
        # Without a GPU, accelerate uses DeepSpeed only if its state is made beforehand.
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        accelerate.PartialState(backend=dist.get_backend())
        ticks = transformers.TrainerCallback()
        ticks.on_train_begin = ticks.on_step_end = lambda *_, **__: tick()
        # Ranks take samples in turn.
        samples = [sample for step in steps for sample in step for _ in range(dist.get_world_size())]
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder,
                deepspeed=self._config,
                accelerator_config={"use_configured_state": True},
                per_device_train_batch_size=1,
                gradient_accumulation_steps=self.work.micro_batches,
                num_train_epochs=1,
                max_grad_norm=0,
                bf16=self._config["bf16"]["enabled"],
                train_sampling_strategy="sequential",
                dataloader_pin_memory=False,
                remove_unused_columns=False,
                save_strategy="no",
            )
            transformers.Trainer(self.model, arguments, lambda batch: batch[0], samples, callbacks=[ticks]).train()
        _check_switch(self._config)


def can_run(engine: str, work: Workload) -> bool:
    """Leaf modules mean nothing under ZeRO-2, and the Trainer is set up for DeepSpeed alone."""
    return not (engine == "stock-leaf" and work.stage == 2) and not (engine == "fsdp2" and work.through_trainer)


def start(engine: str, model: Any, work: Workload, width: int) -> Floor:
    for module in model.modules():
        if isinstance(module, Experts):
            module.run_all = engine in PEERS
    if engine in ("floor", "fsdp2"):
        return (Floor if engine == "floor" else Fsdp2)(model, work)
    if engine == "stock-leaf":
        deepspeed.utils.set_z3_leaf_modules(model, list({type(layer) for layer in _layers(model)}))
    config = ds_config(engine, work, width, sum(param.numel() for param in model.parameters()), model.dtype)
    return (ThroughTrainer if work.through_trainer else DeepSpeed)(model, work, config)


def ds_config(engine: str, work: Workload, width: int, parameters: int, dtype: torch.dtype) -> dict[str, Any]:
    """The Hugging Face Trainer's "auto" sizes, and room for the share of the model that the default has of 7B."""
    sharding: dict[str, Any] = {
        "stage": work.stage,
        "reduce_bucket_size": width**2,
        "stage3_prefetch_bucket_size": width**2 * 9 // 10,
        "stage3_param_persistence_threshold": width * 10,
        "stage3_max_live_parameters": parameters // 7,
        "stage3_max_reuse_distance": parameters // 7,
    }
    if work.offload:
        sharding |= {f"offload_{what}": {"device": "cpu", "pin_memory": True} for what in ("param", "optimizer")}
    return {
        "freestep": {"enabled": engine == "freestep"},
        "zero_optimization": sharding,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": work.micro_batches,
        "gradient_clipping": 0,
        "bf16": {"enabled": dtype == torch.bfloat16},
    }


def _check_switch(config: dict[str, Any]) -> None:
    if freestep.is_active() != config["freestep"]["enabled"]:
        raise RuntimeError("the wrong engine is running: unset FREESTEP")


def _layers(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [layer for child in module.children() for layer in _layers(child)]


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [param for param in model.parameters() if param.requires_grad]


def _adam(model: nn.Module) -> torch.optim.Optimizer:
    """As the Trainer makes it."""
    return torch.optim.AdamW(_trainable(model), lr=2e-5, fused=True)
