"""What the ZeRO-2 and ZeRO-3 optimizers do alike on freestep."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.runtime.base_optimizer import ZeROOptimizer

from freestep.native import native
from freestep.runtime import Seat


@contextlib.contextmanager
def huge_pages() -> Iterator[None]:
    """For code that makes CPU tensors as large as a partition. Its temporaries stay until `free_kept_pages`."""
    native.advise_huge_pages(True)
    try:
        yield
    finally:
        native.advise_huge_pages(False)


def _norm(flat: torch.Tensor) -> torch.Tensor:
    """As accurate as stock's, which first copies every gradient to fp64: fp32 only within short rows."""
    row = 1024
    whole = flat.numel() // row * row
    rows = torch.linalg.vector_norm(flat[:whole].view(-1, row), dim=1)
    norm: torch.Tensor = torch.linalg.vector_norm(torch.cat([rows, flat[whole:]]).double())
    return norm


class Optimizer(ZeROOptimizer):
    _seat: Seat
    gradients: native.GradientSink

    def _sink_options(self, scale: float, offload: bool) -> native.SinkOptions:
        return native.SinkOptions(
            name=self._seat.name,
            bucket_numel=self.reduce_bucket_size,
            scale=scale,
            fp32_only=self.communication_data_type is torch.float32,
            offload=offload,
            deterministic=self._seat.options.deterministic,
        )

    def overlapping_partition_gradients_reduce_epilogue(self) -> None:
        self.gradients.end_backward()

    def finalize_gradient_accumulation_boundary(self) -> None:
        """`step` does it, however the boundary was declared."""

    def _optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        with huge_pages():
            super()._optimizer_step(*args, **kwargs)

    def get_grad_norm_direct(self, gradients: list[torch.Tensor], params: list[Any], **options: Any) -> Any:
        """In a step, `gradients` is one flat tensor."""
        if len(gradients) == 1 and "norm_type" not in options:
            gradients = [_norm(gradients[0].view(-1))]
        return super().get_grad_norm_direct(gradients, params, **options)

    def _offloaded_norm(self, params: list[Any], groups: list[list[Any]]) -> torch.Tensor:
        """Of the group that `params` is. Stock adds up norms that it took as each gradient came."""
        group = next(index for index, each in enumerate(groups) if each is params)
        norm: torch.Tensor = self.get_grad_norm_direct(self.averaged_gradients[group], [*self.param_dict.values()][:1])
        return norm.cpu()

    def reset_cpu_buffers(self) -> None:
        """`step` clears the sums."""
