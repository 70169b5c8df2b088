"""A small routed model, for tests whose subject is not the model."""

import random

import torch
from torch import nn

import ranks
from training import Case

WIDTH = 7  # no world size but 1 divides any parameter evenly


def inputs(key, rows=3):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(key)).to(ranks.device)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        return x + torch.tanh(self.linear(x)) * self.gain


class Routed(nn.Module):
    def __init__(self, layers=6):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(layers))

    def forward(self, x, route=None):
        x = x.to(self.layers[0].gain.dtype)
        for index in range(len(self.layers)) if route is None else route:
            x = self.layers[index](x)
        return x


def routed_loss(forward, model, key):
    route = random.Random(key).choices(range(len(model.layers)), k=3)
    return forward(inputs(key), route).float().square().mean()


def partly_frozen():
    model = Routed()
    model.layers[1].requires_grad_(False)
    model.layers[2].gain.requires_grad_(False)
    return model


ROUTED = Case(partly_frozen, routed_loss)
