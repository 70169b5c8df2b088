"""Fine-tunes a vision-language model under ZeRO-3 on a mix of captioned pictures and plain text.

Nothing here imports freestep or pads a sample with a fake picture: configs/zero3.json has the switch.
"""

import argparse
import faulthandler
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from tqdm import tqdm

import records
import toy

CONFIG = Path(__file__).resolve().parents[1] / "configs" / "zero3.json"
STOCK_PATIENCE_SECONDS = 60


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stock", action="store_true", help="run the same job without the switch")
    parser.add_argument("--gpu", action="store_true", help="give each rank a GPU")
    parser.add_argument("--model", help="a folder or a Hugging Face name (default: a small untrained Qwen2.5-VL)")
    parser.add_argument("--data", type=Path, help='JSON Lines of "text", and optionally "prompt" and "image"')
    parser.add_argument("--output", type=Path, help="a new folder for the result (default: finetuned, with --model)")
    parser.add_argument("--steps", type=int, default=100, help="default: 100")
    parser.add_argument("--ranks", type=int, default=2, help="default: 2")
    parser.add_argument("--learning-rate", type=float, help="default: 1e-3, or 2e-5 with --model")
    args = parser.parse_args()
    if args.steps < 1 or args.ranks < 1:
        parser.error("--steps and --ranks must be at least 1")
    if args.gpu and (gpus := torch.cuda.device_count()) < args.ranks:
        parser.error(f"--gpu needs one for each of the {args.ranks} ranks, and there are {gpus}")
    return args


def train(args: argparse.Namespace) -> None:
    """One rank."""
    import deepspeed

    deepspeed.init_distributed(verbose=False)
    rank, world = dist.get_rank(), dist.get_world_size()
    config = json.loads(CONFIG.read_text())
    if args.stock:
        del config["freestep"]
    processor = transformers.AutoProcessor.from_pretrained(args.model)
    model = transformers.AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    micro_batches = engine.gradient_accumulation_steps()
    data, needed = records.read(args.data), args.steps * micro_batches * world
    shuffle = random.Random(0)
    epochs = [shuffle.sample(data, len(data)) for _ in range(needed // len(data) + 1)]
    own = iter([record for epoch in epochs for record in epoch][rank::world])

    losses = []
    for _ in (progress := tqdm(range(args.steps), unit="step", disable=rank != 0)):
        if args.stock:
            faulthandler.dump_traceback_later(STOCK_PATIENCE_SECONDS, exit=True)
        total = torch.zeros((), device=engine.device)
        for _ in range(micro_batches):
            sample = {name: tensor.to(engine.device) for name, tensor in next(own).encode(processor).items()}
            loss = engine(**sample, use_cache=False).loss
            engine.backward(loss)
            engine.step()
            total += loss.detach()
        dist.all_reduce(total)
        losses.append(total.item() / (micro_batches * world))
        progress.set_postfix_str(f"loss {statistics.mean(losses[-5:]):.3f}")
    faulthandler.cancel_dump_traceback_later()

    if rank == 0:
        print(f"The loss went from {losses[0]:.3f} to {statistics.mean(losses[-5:]):.3f} in {args.steps} steps.")
    if args.output:
        save(model, processor, args.output)
    dist.destroy_process_group()


def save(model: Any, processor: Any, folder: Path) -> None:
    import deepspeed

    if dist.get_rank() == 0:
        with deepspeed.zero.GatheredParameters(model.parameters()):
            model.save_pretrained(folder)
        processor.save_pretrained(folder)
        print(f"Saved to {folder}.")
    dist.barrier()


def launch(args: argparse.Namespace, scratch: Path) -> int:
    """Checks the inputs, makes those that were not given, and starts the ranks."""
    output = None if args.stock else args.output or (args.model and Path("finetuned"))
    rate = args.learning_rate or (2e-5 if args.model else 1e-3)
    try:
        if output and output.exists() and any(output.iterdir()):
            raise ValueError(f"{output} is not empty; choose another --output")
        if output:
            output.mkdir(parents=True, exist_ok=True)
        data = args.data or toy.write_data(scratch)
        texts = [f"{record.prompt}\n{record.text}" for record in records.read(data)]
        model = args.model or toy.write_model(scratch, texts)
        if not hasattr(transformers.AutoProcessor.from_pretrained(model), "image_processor"):
            raise ValueError(f"{model} is not a vision-language model: it has no image processor")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    job = [f"--model={model}", f"--data={data}", f"--steps={args.steps}", f"--learning-rate={rate}"]
    job += ["--stock"] * args.stock + [f"--output={output}"] * bool(output)
    threads = str(max(1, len(os.sched_getaffinity(0)) // args.ranks))
    environment = {"OMP_NUM_THREADS": threads, **os.environ, "DS_ACCELERATOR": "cuda" if args.gpu else "cpu"}
    command = [sys.executable, *launcher, f"--nproc-per-node={args.ranks}", __file__, *job]
    return subprocess.run(command, env=environment).returncode


def main() -> None:
    args = parse_arguments()
    transformers.logging.disable_progress_bar()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return train(args)
    with tempfile.TemporaryDirectory() as scratch:
        status = launch(args, Path(scratch))
    if args.stock and status != 0:
        print(
            "\nWithout the switch the job broke, as shown above. Stock ZeRO-3 pairs collectives by their order,\n"
            "and a rank whose sample has a picture makes more of them than a rank whose sample has none."
        )
    sys.exit(status)


if __name__ == "__main__":
    main()
