"""Ways of reaching a weight that module hooks do not see."""

import copy
import ctypes
from dataclasses import replace
from functools import partial

import deepspeed
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ranks
from toys import WIDTH, Routed, inputs, partly_frozen
from training import Case, check, config, seeded, start


class Project(torch.autograd.Function):
    """Like a fused kernel: reads the weight's shape, and saves the parameter itself."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (x @ weight.data.t()).view(-1, weight.shape[0])

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.t() @ x


class AddByPointer(torch.autograd.Function):
    """Like a Triton kernel: takes every pointer first, and reads through them afterwards."""

    @staticmethod
    def forward(ctx, x, *weights):
        ctx.weights = weights
        return x + AddByPointer.read(weights)

    @staticmethod
    def backward(ctx, grad):
        return grad * AddByPointer.read(ctx.weights), *[None] * len(ctx.weights)

    @staticmethod
    def read(weights):
        pointers = [weight.data_ptr() for weight in weights]
        return sum(ctypes.c_float.from_address(pointer).value for pointer in pointers)


class OverwritesItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(3)


class Tiled(torch.autograd.Function):
    """Like a tiled MLP: one inner backward for each row, with DeepSpeed told to wait for the last."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.x, ctx.layer = x.detach(), layer
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        rows = [row.clone().requires_grad_() for row in ctx.x]
        for row, row_grad in zip(rows, grad, strict=True):
            for param in ctx.layer.parameters():
                param.ds_grad_is_ready = row is rows[-1]
            with torch.enable_grad():
                ctx.layer(row).backward(row_grad)
        return torch.stack([row.grad for row in rows]), None


def fused(model, x):
    return Project.apply(model(x, [0, 2]), model.layers[4].linear.weight)


def view_across_other_layers(model, x):
    view = model.layers[3].linear.weight[1:].t()
    return model(x) @ view


def two_layers_in_one_operation(model, x):
    return torch.einsum("ij,jk,kl->il", model(x, [0]), model.layers[3].linear.weight, model.layers[5].linear.weight)


def inner_modules_called_directly(model, x):
    return model.layers[4].linear(model.layers[0].linear(x))


def frozen_weights_in_a_checkpoint(model, x):
    def segment(x):
        x = Project.apply(x * model.layers[1].gain, model.layers[1].linear.weight)
        return model(x, [2, 3, 4, 5])

    return checkpoint(segment, model(x, [0]), use_reentrant=False)


def raw_pointers(model, x):
    return AddByPointer.apply(model(x), *(layer.linear.weight for layer in model.layers))


def tiled(model, x):
    return Tiled.apply(model(x, [0]), model.layers[3])


def under_the_users_hooks(model, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor], lambda box: box[0]):
        return model(x)


def gradient_penalty(model, x):
    x = x.requires_grad_()
    [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope


def gradient_of_weights_as_a_value(model, x):
    [slope] = torch.autograd.grad(model(x).sum(), model.layers[0].gain)
    return model(x * slope)


def sparse_gradient(model, x):
    return model(torch.nn.functional.embedding(torch.tensor([1, 1, 4]), model.layers[3].linear.weight, sparse=True))


USES = [
    fused,
    view_across_other_layers,
    two_layers_in_one_operation,
    inner_modules_called_directly,
    frozen_weights_in_a_checkpoint,
    raw_pointers,
    tiled,
    under_the_users_hooks,
    gradient_penalty,
    gradient_of_weights_as_a_value,
    sparse_gradient,
]


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = partly_frozen()

    def forward(self, use, x):
        return use(self.inner, x)


def inside_forward(use, forward, model, key):
    return forward(use, inputs(key)).tanh().square().mean()


def outside_forward(use, forward, model, key):
    return use(model.inner, inputs(key)).tanh().square().mean()


@pytest.mark.parametrize("use", USES)
def test_a_use_of_weights_gives_plain_gradients(use):
    cases = [Case(Wrapper, partial(where, use)) for where in (inside_forward, outside_forward)]
    # With room for one layer in a unit, its inner modules carry no hooks.
    check(*cases, *(replace(case, zero={"stage3_max_live_parameters": 130}) for case in cases))


def _bias_beside_an_overwritten_gradient():
    model = seeded(Routed)
    engine = start(model, config(zero={"reduce_bucket_size": 10**9}, gradient_accumulation_steps=1))
    x = torch.ones(WIDTH, requires_grad=True)
    # Both terms get the very same gradient tensor, and the later node gets it first.
    tripled = OverwritesItsGradient.apply(x)
    engine.backward(((tripled + model.layers[0].gain.view(-1)) * torch.ones(WIDTH)).sum())
    return deepspeed.utils.safe_get_full_grad(model.layers[0].gain)


def test_a_gradient_is_not_changed_while_it_waits_in_a_bucket():
    [gradient] = ranks.run(1, _bias_beside_an_overwritten_gradient)
    assert gradient.tolist() == [1] * WIDTH


def _at_rest():
    model = seeded(Routed)
    expected = model.layers[0].linear.weight.detach().clone()
    engine = start(model, config(zero={"stage3_max_live_parameters": 10**9, "stage3_param_persistence_threshold": 7}))
    engine(inputs(0))
    weight = model.layers[0].linear.weight
    assert engine.optimizer.parameter_offload.sharded.stats().fetched > 0
    assert (weight.shape, weight.numel(), weight.ds_shape, weight.ds_status.name) == ((0,), 0, (7, 7), "NOT_AVAILABLE")
    assert {tensor.numel() for name, tensor in model.state_dict().items() if "weight" in name} == {0}
    assert model.layers[0].gain.shape == (WIDTH,)
    assert isinstance(weight, torch.nn.Parameter)
    assert type(copy.deepcopy(weight)) is torch.nn.Parameter
    assert "Parameter" in repr(weight)
    with torch.no_grad():
        weight.zero_()
        torch._foreach_mul_([weight], 2)
        torch.add(weight, 1, out=weight)
    model.to("cpu")
    assert torch.equal(weight.clone(), expected)
    assert weight[0, 0].item() == expected[0, 0]


def test_a_parameter_at_rest_looks_empty_even_if_it_is_resident():
    ranks.run(2, _at_rest)


def _with_a_graph_from_before():
    model = seeded(Routed)
    earlier = model(inputs(0))
    node = start(model, config())(inputs(0), [2]).grad_fn.next_functions[1][0].next_functions[1][0]
    assert node.variable is model.layers[2].gain
    return earlier.shape, {layer.linear.bias.numel() for layer in model.layers}


def test_graphs_name_their_parameters_and_one_from_before_keeps_only_what_it_saved():
    assert ranks.run(1, _with_a_graph_from_before) == [((3, WIDTH), {0})]


def _written_through_a_view():
    engine = start(seeded(Routed), config(zero={"stage3_max_live_parameters": 10**9}))
    with torch.no_grad():
        before = engine(inputs(0))
        engine.module.layers[2].linear.weight[0].zero_()
        with pytest.raises(RuntimeError, match=r"layers\.2\.linear\.weight was changed through a view"):
            engine(inputs(0))
        assert torch.equal(engine(inputs(0)), before)


def test_a_write_that_would_be_lost_is_an_error():
    ranks.run(2, _written_through_a_view)


def _changed_before_backward():
    engine = start(seeded(Routed), config(gradient_accumulation_steps=1))
    x = inputs(0)
    loss = engine(x).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation: a tensor"):
        loss.backward()
    early = engine(inputs(1)).sum()
    engine.backward(engine(inputs(2)).sum())
    engine.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation: a weight"):
        engine.backward(early)


def test_a_tensor_or_weight_that_changed_before_backward_is_an_error():
    ranks.run(1, _changed_before_backward)


def _peak_resident(wrap):
    model = seeded(partial(Routed, 30))
    engine = start(model, config(zero={"stage3_max_live_parameters": 200}))
    for key in range(4):
        with pytest.raises(IndexError):
            engine(inputs(key), [0, 1, 99])
        engine.backward(wrap(engine, inputs(key).requires_grad_()).sum())
        engine.step()
    return engine.optimizer.parameter_offload.sharded.stats().peak_resident


def call(engine, x):
    return engine(x)


@pytest.mark.parametrize(
    "wrap", [call, partial(checkpoint, use_reentrant=True), partial(checkpoint, use_reentrant=False)]
)
def test_the_graph_keeps_no_weights_resident(wrap):
    layer = WIDTH * WIDTH + 2 * WIDTH
    assert ranks.run(2, _peak_resident, wrap) == [3 * layer] * 2
