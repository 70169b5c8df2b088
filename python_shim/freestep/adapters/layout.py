"""Describes a torch model to the engine."""

import sys
from collections.abc import Iterable
from typing import Any

from deepspeed.utils import z3_leaf_module
from torch import nn

from freestep.native import native


class Layout:
    """The engine's layout of `params`, and the translation between its indices and torch's objects."""

    def __init__(
        self,
        root: nn.Module,
        params: Iterable[Any],
        trainable: Iterable[Any],
        persistent: Iterable[Any] = (),
        budget: int = sys.maxsize,
    ) -> None:
        self.params = list(params)
        self._indices = {id(param): index for index, param in enumerate(self.params)}

        modules, parents = _walk(root)
        owned = [self.indices(_own_parameters(module)) for module in modules]
        owned[0] += sorted(set(self._indices.values()).difference(*owned))
        names = {id(param): name for name, param in root.named_parameters()}
        trainable_ids, persistent_ids = set(map(id, trainable)), set(map(id, persistent))
        params_info = [
            native.ParamInfo(
                names.get(id(param), "a parameter outside the model"),
                getattr(param, "ds_numel", param.numel()),
                param.element_size(),
                str(param.dtype),
                id(param) in trainable_ids,
                id(param) in persistent_ids,
            )
            for param in self.params
        ]
        self.native = native.Layout(
            params_info, list(map(native.ModuleInfo, map(_kind, modules), parents, owned)), budget
        )
        self.sites = [modules[index] for index in self.native.site_modules]

    def indices(self, params: Iterable[Any]) -> list[int]:
        """Of those among `params` that are part of this layout."""
        return [self._indices[id(param)] for param in params if id(param) in self._indices]


def _walk(root: nn.Module) -> tuple[list[nn.Module], list[int]]:
    """Each module once, after its parent, and the index of that parent."""
    modules, parents, seen = [root], [-1], {id(root)}
    for parent, module in enumerate(modules):
        for child in module.children():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
                parents.append(parent)
    return modules, parents


def _own_parameters(module: nn.Module) -> list[nn.Parameter]:
    return [*module.parameters(recurse=False), *module.__dict__.get("_external_params", {}).values()]


def _kind(module: nn.Module) -> native.ModuleKind:
    if type(module).forward is nn.Module.forward and "forward" not in module.__dict__:
        return native.ModuleKind.LIST
    if z3_leaf_module(module):
        return native.ModuleKind.LEAF
    return native.ModuleKind.SEQUENCE if isinstance(module, nn.Sequential) else native.ModuleKind.PLAIN
