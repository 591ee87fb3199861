"""For the tests of torch.compile(backend="bbkernels")."""

import copy

import torch
from helpers import assert_close, stock, trained
from torch import nn
from torch.utils._pytree import tree_leaves

from bbkernels.accuracy import projection
from bbkernels.kernels.runtime.tally import kernels_run
from bbkernels.ops.steps import Block, Conv, units


class Written(nn.Module):
    """A model whose forward is `function(self, *inputs)`."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)
        trained(self)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def conv(inputs=8, outputs=8, size=3, bias=True):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=bias)


def compiled(model, **options):
    return torch.compile(model, backend="bbkernels", **{"fullgraph": True} | options)


def chains_in(rewritings):
    return [fused.chain for rewriting in rewritings for fused in rewriting.chains.values()]


def fused_convolutions(rewritings):
    return sum(isinstance(unit, Conv) for chain in chains_in(rewritings) for unit in units(*chain.steps))


def block_sizes(rewritings):
    return [len(step.layers) for chain in chains_in(rewritings) for step in chain.steps if isinstance(step, Block)]


def outcome(call, model, inputs, backward=True):
    """All that a caller can see of one step. The inputs are no leaves, so that the model may write them."""
    leaves = [x.detach().requires_grad_(backward) for x in inputs]
    given = [x.clone() for x in leaves]
    with torch.set_grad_enabled(backward):
        outputs = tree_leaves(call(*given))
    images = [*outputs, *given]
    seen = {
        "images": [image.detach() for image in images],
        "state": dict(model.state_dict()),
        "formats": [[step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1] for x in outputs],
        "aliases": [[a.untyped_storage() is b.untyped_storage() for a in images] for b in images],
    }
    if backward:
        loss = sum((number + 1) * projection(out) for number, out in enumerate(outputs) if out.requires_grad)
        sources = [*leaves, *(weight for weight in model.parameters() if weight.requires_grad)]
        seen["gradients"] = torch.autograd.grad(loss, sources, allow_unused=True, materialize_grads=True)
    return seen


def assert_like_eager(model, *inputs, backward=True, call=None, fuses=True, **options):
    """Returns the compiled model."""
    twin = copy.deepcopy(model)
    call = compiled(model, **options) if call is None else call
    with kernels_run() as kernels:
        ours = outcome(call, model, inputs, backward)
    assert_close(ours, stock(outcome, twin, twin, inputs, backward))
    assert bool(kernels) == fuses
    return call
