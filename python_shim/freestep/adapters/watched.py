"""Tells the watchdog where an engine is, whether freestep or stock DeepSpeed runs it."""

import functools
import sys
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import nn

from freestep import diagnoses, watch
from freestep.adapters.layout import Layout
from freestep.config import Options
from freestep.native import native

Phase = native.Phase


class _Pass:
    """What the module hooks need to know. They are plain functions, so that a model can still be pickled."""

    training = False  # in the forward pass of an engine, with gradients
    backward = False


def _entered(name: str, always: bool, *_: Any) -> None:
    # Evaluation on some ranks alone is no divergence, except that stock ZeRO-3 cannot bear it.
    if not torch.compiler.is_dynamo_compiling():
        native.enter_unit(name, (always or _Pass.training) and not _Pass.backward)


def attach(engine: Any, options: Options) -> None:
    """Collective."""
    watch.start(options)
    observing = options.mode == "observe"
    if observing and dist.get_rank() == 0:
        print("freestep: observing; stock DeepSpeed runs this engine", flush=True)
    engine.__class__ = _watched_class(engine.__class__)
    engine.__dict__["_drift"] = diagnoses.NoneDrift()
    # The stages of a pipeline run different modules by design.
    if engine.pipeline_parallelism:
        return
    names = {id(module): name for name, module in engine.module.named_modules()}
    always = observing and engine.zero_optimization_stage() == 3
    engine.__dict__["_watch_hooks"] = [
        module.register_forward_pre_hook(functools.partial(_entered, names[id(module)], always), prepend=True)
        for module in _landmarks(engine.module, observing)
        if names[id(module)]
    ]


def _landmarks(model: nn.Module, observing: bool) -> list[nn.Module]:
    """The layers. Under stock, which pairs each module's collectives, also every module with parameters."""
    params = list(model.parameters())
    modules = Layout(model, params, ()).sites
    if observing:
        modules += [module for module in model.modules() if any(True for _ in module.parameters(recurse=False))]
    return [module for module in dict.fromkeys(modules) if not isinstance(module, torch.jit.ScriptModule)]


@functools.cache
def _watched_class(base: type) -> type:
    return type(base.__name__, (_Watched, base), {})


class _Watched(DeepSpeedEngine):
    def _begin(self, phase: native.Phase) -> None:
        if isinstance(getattr(self.optimizer, "param_groups", None), list):
            native.set_step(self.global_steps + 1, self.micro_steps % self.gradient_accumulation_steps() + 1)
        native.set_phase(phase)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().forward(*args, **kwargs)
        outer, _Pass.training = _Pass.training, _Pass.training or torch.is_grad_enabled()
        self._begin(Phase.FORWARD)
        try:
            result = super().forward(*args, **kwargs)
        finally:
            _Pass.training = outer
        # After an exception, the record keeps the phase in which it was raised.
        native.set_phase(Phase.FORWARD if outer else Phase.BETWEEN)
        return result

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        self._begin(Phase.BACKWARD)
        _Pass.backward = True
        try:
            result = super().backward(*args, **kwargs)
        except RuntimeError as error:
            if cause := diagnoses.explain_checkpoint(error, self.module):
                raise RuntimeError(cause) from error
            raise
        finally:
            _Pass.backward = False
        native.set_phase(Phase.BETWEEN)
        return result

    def _take_model_step(self, *args: Any, **kwargs: Any) -> None:
        self._begin(Phase.STEP)
        super()._take_model_step(*args, **kwargs)
        native.end_route()
        native.set_step(self.global_steps + 1, 0)
        native.set_phase(Phase.BETWEEN)
        if (count := diagnoses.none_count()) and (warning := self._drift.after_step(self.global_steps, count)):
            print(warning, file=sys.stderr, flush=True)

    def destroy(self) -> None:
        for hook in self.__dict__.pop("_watch_hooks", ()):
            hook.remove()
        super().destroy()
