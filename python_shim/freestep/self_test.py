"""One rank of the job that `freestep doctor` runs."""

import copy
import sys

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

import freestep
from freestep import local_job

WIDTH, LAYERS, STEPS = 67, 5, 3


class Routed(nn.Module):
    """Each sample takes layers of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))

    def forward(self, seed: int, device: torch.device) -> torch.Tensor:
        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(4, WIDTH, generator=generator).to(device)
        for index in torch.randperm(LAYERS, generator=generator)[: 1 + seed % LAYERS].tolist():
            x = x + self.layers[index](x).tanh()
        return x.square().mean()


def main(placement: str) -> None:
    device = local_job.join()
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    plain = Routed()
    model = copy.deepcopy(plain)
    config = {
        "freestep": {"placement": placement},
        "zero_optimization": {"stage": 3, "stage3_max_live_parameters": 0, "stage3_param_persistence_threshold": 0},
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
    }
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)[0]
    if not freestep.is_active():
        sys.exit("freestep is switched off: unset FREESTEP")
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for first in range(0, STEPS * world, world):
        engine.backward(engine(first + rank, device))
        engine.step()
        for seed in range(first, first + world):
            (plain(seed, torch.device("cpu")) / world).backward()
        optimizer.step()
        optimizer.zero_grad()
    with deepspeed.zero.GatheredParameters(model.parameters()):
        # Loose enough for TF32, which some containers switch on.
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-4, check_device=False)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
