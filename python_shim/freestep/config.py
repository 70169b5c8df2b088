"""The "freestep" key of a DeepSpeed config."""

import dataclasses
import difflib
import json
import os
from collections.abc import Mapping
from typing import Any

KEY = "freestep"


class ConfigError(ValueError):
    def __str__(self) -> str:
        return f"freestep: {super().__str__()}"


@dataclasses.dataclass(frozen=True)
class Options:
    enabled: bool = True
    transport: str = "auto"
    link_seconds: float = 15.0
    placement: str = "auto"
    deterministic: bool = False
    mode: str = "train"
    watchdog: bool = True
    on_divergence: str = "continue"
    stall_seconds: float = 60.0


CHOICES = {
    "transport": ("auto", "peer", "collective"),
    "placement": ("auto", "device", "host"),
    "mode": ("train", "observe"),
    "on_divergence": ("continue", "error"),
}


def read_options(ds_config: Mapping[str, Any]) -> Options:
    """The options in `ds_config`, with the environment's overrides."""
    options = _parse(ds_config[KEY]) if KEY in ds_config else _absent(ds_config)
    if transport := os.environ.get("FREESTEP_TRANSPORT"):
        if transport not in CHOICES["transport"]:
            choices = ", ".join(CHOICES["transport"])
            raise ConfigError(
                f"the environment variable FREESTEP_TRANSPORT is {transport!r}; it must be one of {choices}"
            )
        options = dataclasses.replace(options, transport=transport)
    match os.environ.get("FREESTEP", ""):
        case "":
            return options
        case "0" | "1" as override:
            return dataclasses.replace(options, enabled=override == "1")
        case other:
            raise ConfigError(f"the environment variable FREESTEP is {other!r}; it must be 1 or 0")


def _absent(ds_config: Mapping[str, Any]) -> Options:
    # DeepSpeed ignores keys that it does not know, so a misspelt switch would train on stock in silence.
    for key in ds_config:
        if difflib.get_close_matches(str(key).lower(), [KEY], cutoff=0.85):
            raise ConfigError(f'unknown key "{key}" in the DeepSpeed config; did you mean "{KEY}"?')
    return Options(enabled=False)


def _parse(section: object) -> Options:
    if isinstance(section, bool):
        return Options(enabled=section)
    if not isinstance(section, Mapping):
        raise ConfigError(f'"{KEY}" is {section!r}; it must be an object, such as {{"enabled": true}}')
    defaults = dataclasses.asdict(Options())
    for key, value in section.items():
        if key not in defaults:
            [nearest] = difflib.get_close_matches(str(key).lower(), defaults, n=1, cutoff=0)
            raise ConfigError(f'unknown key "{key}" under "{KEY}"; the nearest valid key is "{nearest}"')
        if key in CHOICES and value not in CHOICES[key]:
            choices = ", ".join(map(json.dumps, CHOICES[key]))
            raise ConfigError(f'"{key}" under "{KEY}" is {value!r}; it must be one of {choices}')
        if key.endswith("_seconds"):
            if type(value) not in (int, float) or not value > 0:
                raise ConfigError(f'"{key}" under "{KEY}" is {value!r}; it must be a positive number, without quotes')
        elif type(value) is not (wanted := type(defaults[key])):
            raise ConfigError(f'"{key}" under "{KEY}" is {value!r}; it must be a {wanted.__name__}, without quotes')
    options = Options(**section)
    if not options.watchdog and (options.mode == "observe" or options.on_divergence == "error"):
        raise ConfigError('"mode": "observe" and "on_divergence": "error" need the watchdog, but "watchdog" is false')
    return options
