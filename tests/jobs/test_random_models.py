"""Generated models, routes and settings."""

import random
from functools import partial

import pytest
import torch
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from torch import nn
from torch.utils.checkpoint import checkpoint

from toys import WIDTH, Layer, inputs
from training import Case, check


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.9))
        self.nothing = nn.Parameter(torch.empty(0))

    def forward(self, x):
        return x * self.scale + self.nothing.sum()


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.ParameterList(torch.randn(WIDTH, WIDTH) / WIDTH for _ in range(3))

    def forward(self, x):
        return x + x @ self.rows[len(x) % 3]


class Branching(nn.Module):
    """Calls some of its parts in any order, some under checkpointing, and uses weights of others."""

    def __init__(self, draw, depth):
        super().__init__()
        self.salt = draw.random()
        self.parts = nn.ModuleList(random_module(draw, depth + 1) for _ in range(draw.randint(2, 5)))
        if draw.random() < 0.3:
            self.parts.append(self.parts[0])

    def call(self, index, key, x):
        part = self.parts[index]
        return torch.tanh(part(x, key) if isinstance(part, Branching) else part(x))

    def forward(self, x, key):
        draw = random.Random(key + self.salt)
        for index in draw.choices(range(len(self.parts)), k=draw.randint(0, 4)):
            call = partial(self.call, index, key)
            match draw.randrange(5):
                case 0 if x.requires_grad:
                    x = checkpoint(call, x, use_reentrant=True)
                case 1:
                    x = checkpoint(call, x, use_reentrant=False)
                case 2:
                    x = x * (1 + draw.choice(list(self.parameters())).square().sum().sin() / 4)
                case _:
                    x = call(x)
        return x


def random_module(draw, depth):
    if depth < 3 and draw.random() < 0.3:
        return Branching(draw, depth)
    inner = draw.randint(1, 40)
    mlp = partial(nn.Sequential, nn.Linear(WIDTH, inner), nn.GELU(), nn.Linear(inner, WIDTH, bias=False))
    return draw.choice([Layer, Scaled, Table, mlp, partial(nn.LayerNorm, WIDTH)])()


def random_model(seed):
    draw = random.Random(seed)
    model = Branching(draw, 0)
    layers = [module for module in model.modules() if isinstance(module, Layer)]
    if len(layers) > 1:
        layers[-1].linear.weight = layers[0].linear.weight
    frozen = draw.choice([0, 0.3, 0.97])
    for param in [param for param in model.parameters() if param.numel()][1:]:
        param.requires_grad_(draw.random() >= frozen)
    return model


def loss(forward, model, key):
    return forward(inputs(key, 1 + key % 4), key).square().mean()


def random_case(seed):
    draw = random.Random(-seed)
    zero = {
        "stage3_max_live_parameters": draw.choice([0, 150, 600, 10**9]),
        "stage3_prefetch_bucket_size": draw.choice([0, 200, 10**9]),
        "stage3_param_persistence_threshold": draw.choice([0, WIDTH, 100]),
        "sub_group_size": draw.choice([20, 10**9]),
        "reduce_bucket_size": draw.choice([1, 100, 10**9]),
        "round_robin_gradients": draw.random() < 0.5,
    }
    if draw.random() < 0.3 and "parameter_alignment" in DeepSpeedZeroConfig.model_fields:
        zero["parameter_alignment"] = True
    config = {"gradient_clipping": draw.choice([0, 0.05])}
    return Case(partial(random_model, seed), loss, config, zero, uneven=draw.random() < 0.3)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_random_models_on_random_routes(stage, world):
    first = 1000 * stage + 100 * world
    check(*map(random_case, range(first, first + 12)), stage=stage, world=world)
    check(*map(random_case, range(first + 12, first + 20)), stage=stage, world=world, TEST_NO_SPARE_CORE="1")
