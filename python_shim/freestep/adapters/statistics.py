"""The figures behind `freestep.stats()` and DeepSpeed's monitor."""

import dataclasses
from collections.abc import Sequence

from freestep.native import native

_PEAK = "peak_resident_parameters"


@dataclasses.dataclass
class Meters:
    """Those of one engine."""

    runtime: native.Runtime
    sharded: native.ShardedModel | None
    _last: dict[str, float] = dataclasses.field(default_factory=dict)

    def since_last_call(self) -> dict[str, float]:
        last, self._last = self._last, read([self])
        return {key: value - (last.get(key, 0) if key != _PEAK else 0) for key, value in self._last.items()}


def read(engines: Sequence[Meters]) -> dict[str, float]:
    weight_bytes, gradient_bytes, seconds = engines[-1].runtime.meter()
    models = [engine.sharded.stats() for engine in engines if engine.sharded is not None and engine.sharded.open]
    return {
        "prefetch_hits": sum(model.prefetch_hits for model in models),
        "prefetch_misses": sum(model.misses for model in models),
        "weight_bytes": weight_bytes,
        "gradient_bytes": gradient_bytes,
        "waited_seconds": seconds,
        _PEAK: sum(model.peak_resident for model in models),
    }
