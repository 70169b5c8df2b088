"""DeepSpeedZeRoOffload on freestep: a model's sharded weights, and the hooks on its modules."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import nn
from torch._dynamo.decorators import skip

from freestep import saved_tensors
from freestep.adapters import versions, zero_init
from freestep.adapters.layout import Layout
from freestep.config import ConfigError
from freestep.empty_parameter import empty_class
from freestep.native import native
from freestep.runtime import Seat

_OPEN: dict[native.ShardedModel, "ParameterOffload"] = {}


class ParameterOffload(DeepSpeedZeRoOffload):
    """After the constructor, `claim`, `describe` and `adopt` take the parameters over from stock."""

    layout: Layout
    sharded: native.ShardedModel

    def __init__(self, seat: Seat, *args: Any, **kwargs: Any) -> None:
        self._seat = seat
        self._loading = False
        self._stock_attributes: list[dict[str, Any]] = []
        super().__init__(*args, **kwargs)
        # With none listed, stock gathers none after a step or a checkpoint.
        self._persistent: list[Any] = self.persistent_parameters
        self.persistent_parameters: list[Any] = []

    @classmethod
    def without_optimizer(cls, seat: Seat, *args: Any, **kwargs: Any) -> "ParameterOffload":
        self = cls(seat, *args, **kwargs)
        self.claim(())
        self.describe(())
        self.adopt((), None)
        return self

    def setup_zero_stage3_hooks(self) -> None:
        for module in self.module.modules():
            module._parameters = versions.plain_parameters(module)

    def claim(self, trainable: Sequence[Any]) -> None:
        """Leaves the shards that this engine will own on one device, and in no other engine's use."""
        self._release_from_other_engines(trainable)
        shards = [param.ds_tensor for param in self._unclaimed()]
        # Under offload, stock still keeps the shards of persistent parameters on the GPU.
        if self.offload_device is not None or any(shard.is_cpu for shard in shards):
            for shard in shards:
                shard.data = shard.cpu()

    def _unclaimed(self) -> list[Any]:
        return [param for param in self.module.parameters() if not native.find(param)]

    def _release_from_other_engines(self, trainable: Sequence[Any]) -> None:
        """An earlier engine of the same model gives way to one that trains it, as after `Trainer.evaluate()`.

        Frozen parameters that two models share stay with the first.
        """
        own = set(map(id, self.module.parameters()))
        for param in trainable:
            if found := native.find(param):
                earlier = _OPEN[found[0]]
                if not own.issuperset(map(id, earlier.layout.params)):
                    raise ConfigError(
                        f"{self._seat.name} would train parameters that are also part of {earlier._seat.name}, "
                        "a different model. Initialize the engine that trains them first."
                    )
                earlier.destroy()

    def describe(self, trainable: Sequence[Any]) -> Layout:
        budget = self._max_available_parameters_in_numel
        self.layout = Layout(self.module, self._unclaimed(), trainable, self._persistent, budget)
        return self.layout

    def adopt(self, contiguous: Sequence[Sequence[Any]], gradients: native.GradientSink | None) -> None:
        """Collective. The shards of each list in `contiguous` end up back to back, in one storage."""
        zero_init.install()
        zero_init.restore_linear()
        saved_tensors.install()
        sources = []
        for param in self.layout.params:
            param.partition()
            self._stock_attributes.append(
                {name: param.__dict__.pop(name) for name in ("ds_status", "item", "all_gather_coalesced")}
            )
            param.__dict__.update(
                ds_status=ZeroParamStatus.AVAILABLE, all_gather_coalesced=zero_init.all_gather_coalesced
            )
            empty = empty_class(param.__class__, ds_status=ZeroParamStatus.NOT_AVAILABLE)
            sources.append(native.Source(param, empty, param.ds_shape, param.ds_tensor))
        budget = native.Budget(self._max_available_parameters_in_numel, self._prefetch_bucket_sz)
        runs = [self.layout.indices(run) for run in contiguous]
        self.sharded = native.ShardedModel(
            self._seat.runtime, self.layout.native, sources, runs, budget, gradients, self._seat.name
        )
        _OPEN[self.sharded] = self
        self._register_deepspeed_module(self.module)

    def _register_deepspeed_module(self, *_: Any) -> None:
        """Also called by trainers, after they have removed the hooks for generation."""
        self._remove_module_hooks()
        for site, module in enumerate(self.layout.sites):
            self._hook(site, module)

    def _hook(self, site: int, module: nn.Module) -> None:
        enter, leave = self.sharded.enter, self.sharded.exit
        # torch.compile runs these as they are. Unlike `torch.compiler.disable`, this costs nothing at each call.
        before, after = skip(lambda *_: enter(site)), skip(lambda *_: leave(site))
        self.forward_hooks.append(module.register_forward_pre_hook(before, prepend=True))
        self.forward_hooks.append(module.register_forward_hook(after, always_call=True))

    def _remove_module_hooks(self) -> None:
        while self.forward_hooks:
            self.forward_hooks.pop().remove()

    @contextlib.contextmanager
    def writing(self, params: Sequence[Any], reason: str, *, stale_graphs: bool = False) -> Iterator[None]:
        """Collective. The shards of `params` may be changed inside."""
        self.sharded.quiesce(self.layout.indices(params), reason, stale_graphs)
        try:
            yield
            self.sharded.check_shards()
        except BaseException:
            self.sharded.abandon_write()
            raise
        self.sharded.publish(reason)
        self.sharded.bind_persistent()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Only the outermost of DeepSpeed's nested loads is collective: ranks may take the inner ones in turn."""
        if self._loading:
            yield
            return
        self._loading = True
        try:
            with self.writing(self.layout.params, "a checkpoint load"):
                yield
        finally:
            self._loading = False

    def partition_all_parameters(self) -> None:
        self.sharded.partition_all()

    def empty_partition_cache(self) -> None:
        self.sharded.evict_all()

    def release_backward_leftovers(self) -> None:
        """Backward holds no unit beyond the operation that needs it."""

    def destroy(self) -> None:
        """Leaves stock ZeRO-3 parameters behind."""
        if _OPEN.pop(self.sharded, None) is None:
            return
        self._remove_module_hooks()
        self.sharded.close()
        for param, attributes in zip(self.layout.params, self._stock_attributes, strict=True):
            param.__dict__.update(attributes)
