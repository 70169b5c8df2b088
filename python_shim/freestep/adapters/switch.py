"""Decides, for each engine as it is made, whether it runs on freestep. Stock jobs load nothing else."""

import functools
import inspect
from typing import Any

from freestep import config
from freestep.adapters import seams


def install() -> None:
    _switch_engines()
    _switch_zero_init()


def _switch_zero_init() -> None:
    from deepspeed.runtime.zero.partition_parameters import Init

    stock_init = Init.__init__

    @functools.wraps(stock_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        ds_config = kwargs.get("config_dict_or_path")
        if isinstance(ds_config, dict) and config.read_options(ds_config).enabled:
            from freestep.adapters import versions

            versions.finish_gathers_in_order()
        stock_init(self, *args, **kwargs)

    Init.__init__ = init


def _switch_engines() -> None:
    from deepspeed.runtime.engine import DeepSpeedEngine

    stock_init = DeepSpeedEngine.__init__

    @functools.wraps(stock_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(stock_init).bind(self, *args, **kwargs).arguments
        ds_config = arguments.get("config_class")
        options = config.read_options(ds_config._param_dict) if ds_config is not None else None
        if options is None or not options.enabled:
            stock_init(self, *args, **kwargs)
            return
        construct = functools.partial(stock_init, self, *args, **kwargs)
        seams.check(observing=options.mode == "observe")
        if options.mode == "train":
            from freestep.adapters import engine

            engine.take_over(self, options, arguments, construct)
        else:
            construct()
        if options.watchdog:
            from freestep.adapters import watched

            watched.attach(self, options)

    DeepSpeedEngine.__init__ = init
