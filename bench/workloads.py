"""What the benchmark times."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from bench import models


@dataclass(frozen=True)
class Workload:
    build: Callable[[int, int], nn.Module]  # from width and depth
    words: tuple[int, int]  # the shortest and the longest sample
    pictures: float = 0  # the share of samples that have one
    side: int = 10  # of a picture, in patches
    stage: int = 3
    micro_batches: int = 2
    new_tokens: int = 0  # if any, it generates and does not train
    offload: bool = False  # of weights and optimizer, to the CPU
    through_trainer: bool = False  # the Hugging Face Trainer drives DeepSpeed
    size: tuple[int, int] | None = None  # the width and depth, whatever the options say

    def sample(self, seed: int, always_picture: bool, scale: int, device: torch.device) -> models.Sample:
        """With `always_picture`, plain text gets the smallest picture there is: the usual way to keep ranks in step."""
        draw = random.Random(seed)
        words, has_picture = draw.randint(*self.words), draw.random() < self.pictures
        side = self.side * scale if has_picture else 2 * (always_picture and self.pictures > 0)
        return models.sample(seed, words * scale**2, side, device)


def _vl_lora(width: int, depth: int) -> nn.Module:
    return models.lora(models.checkpointed(models.qwen_vl(width, depth)))


def _tree(width: int, depth: int) -> nn.Module:
    return models.qwen_vl(width, depth, vision_depth=32)


# Qwen2.5-VL-7B's modules with tiny tensors, so that a step is all host time.
_TREE = (64, 28)

WORKLOADS = {
    "vl-lora": Workload(_vl_lora, words=(40, 40), pictures=1),
    "vl-lora-zero2": Workload(_vl_lora, words=(40, 40), pictures=1, stage=2),
    "vl-lora-trainer": Workload(_vl_lora, words=(40, 40), pictures=1, through_trainer=True),
    "vl-mixed": Workload(models.qwen_vl, words=(16, 112), pictures=0.4, micro_batches=6),
    "llama-zero3": Workload(models.llama, words=(96, 96)),
    "llama-zero2": Workload(models.llama, words=(96, 96), stage=2),
    "llama-offload": Workload(models.llama, words=(96, 96), offload=True),
    "llama-generate": Workload(models.llama, words=(24, 24), micro_batches=1, new_tokens=12),
    "experts": Workload(models.with_experts, words=(24, 24)),
    "tree-lora": Workload(lambda *size: models.lora(_tree(*size)), words=(4, 4), pictures=1, side=2, size=_TREE),
    "tree-generate": Workload(_tree, words=(4, 4), micro_batches=1, new_tokens=8, size=_TREE),
}
