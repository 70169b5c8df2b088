"""DeepSpeedEngine on freestep."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
import torch.distributed as dist
from deepspeed.runtime import engine as stock
from deepspeed.runtime.zero import stage3 as stock_stage3

from freestep import runtime
from freestep.adapters import comm, statistics, support, versions
from freestep.adapters.optimizer import huge_pages
from freestep.adapters.parameter_offload import ParameterOffload
from freestep.adapters.stage2 import Stage2Optimizer
from freestep.adapters.stage3 import Stage3Optimizer
from freestep.config import ConfigError, Options
from freestep.native import native

ACTIVE: weakref.WeakSet[Any] = weakref.WeakSet()
_BROADCAST_BYTES = 2**20


def take_over(engine: Any, options: Options, arguments: dict[str, Any], construct: Callable[[], None]) -> None:
    """Turns `engine` into one that runs on freestep, and then runs its constructor."""
    config = arguments["config_class"]
    # Trainers make a reference model's engine from the policy's config, with stage 0 unless it was 3.
    # It shards nothing and has no gradients, so there is nothing to replace.
    if config.zero_optimization_stage == 0 and arguments.get("optimizer") is None and config.optimizer_name is None:
        return construct()
    support.check(config, arguments)
    engine.__class__ = _engine_class(engine.__class__)
    engine.__dict__["_options"] = options
    construct()
    if engine not in ACTIVE:
        made = type(engine.optimizer).__name__
        raise ConfigError(f"cannot take over, since the engine has made a {made} in place of its ZeRO optimizer")


def stats() -> dict[str, float]:
    return statistics.read([engine._meters for engine in ACTIVE])


@functools.cache
def _engine_class(stock_class: type) -> type:
    # Some trainers recognise an engine by the name of its class.
    ours = HookedEngine if versions.HOOKS_OUTPUTS else Engine
    bases = (ours,) if stock_class is stock.DeepSpeedEngine else (stock_class, ours)
    return type(stock_class.__name__, bases, {})


def _with_graph(loss: Any) -> Any:
    """DeepSpeed rejects a loss without grad_fn, which is what a rank has if it ran nothing trainable."""
    if not isinstance(loss, torch.Tensor) or loss.grad_fn is not None:
        return loss
    with torch.enable_grad():
        return (loss if loss.requires_grad else loss.float().clone().requires_grad_()).clone()


class Engine(stock.DeepSpeedEngine):
    _in_forward_hook = False

    def _configure_zero_optimizer(self, optimizer: Any) -> Any:
        support.check_built(self, optimizer)
        seat = runtime.join(self.device, self._options)
        comm.unlink_all_reduce_buffer()
        stage2 = functools.partial(Stage2Optimizer, seat, self.module)
        stage3 = functools.partial(Stage3Optimizer, seat)
        inference = functools.partial(ParameterOffload.without_optimizer, seat)
        with (
            mock.patch.multiple(stock, DeepSpeedZeroOptimizer=stage2, DeepSpeedZeRoOffload=inference),
            mock.patch.multiple(stock_stage3, DeepSpeedZeroOptimizer_Stage3=stage3),
            huge_pages(),
        ):
            result = super()._configure_zero_optimizer(optimizer)
        native.free_kept_pages()
        weakref.finalize(result, native.free_kept_pages)
        if self.device.type == "cuda":
            # Where the weights were before they moved is of no use to anyone, least of all if it is pinned.
            torch.cuda.empty_cache()
            torch._C._host_emptyCache()
        weights = getattr(result, "parameter_offload", result)
        self.__dict__["_meters"] = statistics.Meters(seat.runtime, getattr(weights, "sharded", None))
        ACTIVE.add(self)
        if dist.get_rank() == 0:
            # DeepSpeed's logger hides anything below a warning.
            print(
                f"freestep: {seat.name} runs ZeRO-{int(self.zero_optimization_stage())} on {dist.get_world_size()} "
                f"rank(s), transport {seat.runtime.transport}",
                flush=True,
            )
        return result

    def _broadcast_model(self) -> None:
        """In buckets. Stock sends each parameter on its own, and waits for it."""
        tensors: list[torch.Tensor] = []
        with mock.patch.object(stock.dist, "broadcast", lambda tensor, *_, **__: tensors.append(tensor)):
            super()._broadcast_model()
        if tensors:
            # The watchdog sees this wait, and not those inside torch.
            dist.barrier(self.seq_data_parallel_group)
            torch._C._distributed_c10d._broadcast_coalesced(self.seq_data_parallel_group, tensors, _BROADCAST_BYTES, 0)

    def _check_for_duplicates(self, optimizer: Any) -> None:
        """Stock's search takes quadratic time, so it runs only to name one."""
        params = [id(param) for group in optimizer.param_groups for param in group["params"]]
        if len(set(params)) < len(params):
            super()._check_for_duplicates(optimizer)

    def destroy(self) -> None:
        ACTIVE.discard(self)
        super().destroy()

    def _take_model_step(self, *args: Any, **kwargs: Any) -> None:
        super()._take_model_step(*args, **kwargs)
        if self.monitor.enabled and self.global_rank == 0:
            changes = self._meters.since_last_call()
            self.monitor.write_events([(f"freestep/{key}", changes[key], self.global_samples) for key in changes])

    # Around each forward, stock walks all modules to arm their ZeROOrderedDict. Fetch on use replaces that.

    def zero_optimization_partition_weights(self) -> bool:
        return not self._in_forward_hook and super().zero_optimization_partition_weights()

    @contextlib.contextmanager
    def _without_module_walk(self) -> Iterator[None]:
        self.__dict__["_in_forward_hook"] = True
        try:
            yield
        finally:
            self.__dict__["_in_forward_hook"] = False

    def _forward_prologue(self, *args: Any) -> Any:
        with self._without_module_walk():
            return super()._forward_prologue(*args)

    def _forward_epilogue(self) -> None:
        with self._without_module_walk():
            super()._forward_epilogue()

    def backward(self, loss: Any, *args: Any, **kwargs: Any) -> Any:
        return super().backward(self._differentiable(loss), *args, **kwargs)

    def _differentiable(self, loss: Any) -> Any:
        return _with_graph(loss)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        with self._loading():
            return super().load_checkpoint(*args, **kwargs)

    def load_module_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with self._loading():
            return super().load_module_state_dict(*args, **kwargs)

    def _loading(self) -> contextlib.AbstractContextManager[None]:
        if not self.zero_optimization_partition_weights():
            return contextlib.nullcontext()
        if isinstance(self.optimizer, ParameterOffload):
            return self.optimizer.loading()
        optimizer: Stage3Optimizer = self.optimizer
        return optimizer.parameter_offload.loading()

    def coalesce_grad_reduction(self) -> NoReturn:
        raise NotImplementedError("freestep: coalesce_grad_reduction is not supported yet")

    def offload_states(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("freestep: offload_states is not supported yet")


class HookedEngine(Engine):
    """For the releases in which hooks on the outputs of forward start the backward pass."""

    def scale(self, loss: Any) -> Any:
        return super().scale(self._differentiable(loss))

    def _differentiable(self, loss: Any) -> Any:
        result = _with_graph(loss)
        if result is not loss:
            # What the hooks on the outputs of forward would have done.
            result.register_hook(lambda _: self._backward_prologue())
        return result

    def _backward_prologue(self) -> None:
        # Stock refuses a backward pass through an engine without an optimizer, such as a reward model's.
        if not isinstance(self.optimizer, ParameterOffload):
            super()._backward_prologue()

    def _backward_prologue_per_tensor(self, grad: Any) -> Any:
        # Under a plain loss.backward(), stock divides by the accumulation count at each output of forward:
        # twice over if one output, such as the loss, was computed from another. Divide the gradients instead.
        if not isinstance(self.optimizer, ParameterOffload):
            self.optimizer.gradients.scale_backward(super()._backward_prologue_per_tensor(1.0))
        return grad
