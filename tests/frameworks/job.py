"""One rank of a framework's own training job: job.py FRAMEWORK OPTIONS.json"""

import json
import os
import sys
from pathlib import Path

import accelerate
import torch

import freestep

framework, options = sys.argv[1], json.loads(Path(sys.argv[2]).read_text())
sharded = "deepspeed" in options
if sharded and not torch.cuda.is_available():
    # Without a GPU, accelerate uses DeepSpeed only if its state is made beforehand, and is then kept.
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    accelerate.PartialState(backend="gloo")
    accelerate.state.AcceleratorState._reset_state = staticmethod(lambda **_: None)
if framework == "llamafactory":
    from llamafactory.train.tuner import run_exp

    run_exp(options)
else:
    from swift.arguments import SftArguments
    from swift.pipelines import sft_main

    sft_main(SftArguments(**options))
Path(options["output_dir"], "active").write_text(str(freestep.is_active()))
