import copy
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from torch import nn

import bbkernels
from bbkernels.accuracy import judge, projection
from bbkernels.kernels.runtime.gpu import default_device, gpu_of

ROOT = Path(__file__).parents[1]
DEVICE = default_device()
ON_GPU = DEVICE.type == "cuda"
COMPILED = gpu_of(DEVICE) is not None  # on a GPU or in the simulator, rather than in the interpreter
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
without_shrinking = settings(seeded, phases=[Phase.generate])  # which takes minutes where an example runs a network


def randn(*shape, dtype=torch.float32, channels_last=False):
    x = torch.randn(*shape).to(DEVICE, dtype)
    return x.contiguous(memory_format=torch.channels_last) if channels_last else x


def trained(model):
    """Give norms and biases values like a trained network's, some scales negative."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            if module.affine:
                module.weight.data.uniform_(0.5, 1.5)[::5] *= -1
                module.bias.data.normal_(0.1, 0.3)
            if module.track_running_stats:
                module.running_mean.normal_(0, 0.3)
                module.running_var.uniform_(0.5, 2)
        elif isinstance(module, nn.modules.conv._ConvNd) and module.bias is not None:
            module.bias.data.normal_(0, 0.3)
    return model.to(DEVICE)


def small_densenet(**options):
    defaults = {"growth_rate": 8, "block_config": (2, 2), "num_init_features": 16, "num_classes": 5}
    return trained(bbkernels.DenseNet(**defaults | options))


def small_vgg(batch_norm=False):
    return trained(bbkernels.make_layers([16, 16, "M", 32, 32, "M"], batch_norm))


def clear_of_kinks(model, x):
    """`x`, nudged until no ReLU is within float32's error of zero. In a small network a single flip there
    would outweigh all rounding, for us or for stock. A large one always has some, and gets `x` back."""
    exact, nearest, candidate = copy.deepcopy(model).double(), [], x.detach()
    for module in exact.modules():
        if isinstance(module, nn.ReLU):
            module.register_forward_pre_hook(lambda _, inputs: nearest.append(inputs[0].abs().min().item()))
    for _ in range(20):
        nearest.clear()
        stock(exact, candidate.double())
        if min(nearest, default=1) > 3e-6:
            return candidate.requires_grad_(x.requires_grad)
        candidate = x.detach() + 0.01 * torch.randn_like(x)
    return x


def assert_accurate(model, x, dtype=None, backward=True, mode="strict"):
    if backward and (dtype or x.dtype) == torch.float32:
        x = clear_of_kinks(model, x)
    _, verdicts = judge(model, x, dtype, projection if backward else None, mode)
    assert all(verdict.passed for verdict in verdicts), "\n".join(map(str, verdicts))


def assert_close(got, want, **options):
    """For results that must agree in float32. Tests that use it switch TF32 off."""
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True, **options)


def stock(function, *arguments):
    with bbkernels.fusion("off"):
        return function(*arguments)


def kernels_of(model, x):
    return {name for row in bbkernels.explain(model, x).rows for name in row.kernels}


def results(model, x, loss=projection):
    """The output and every gradient of one step, from a clean start."""
    x = x.detach().requires_grad_()
    out = model(x)
    leaves = [x, *(weight for weight in model.parameters() if weight.requires_grad)]
    return out.detach(), torch.autograd.grad(loss(out), leaves, allow_unused=True)


def assert_like_stock(model, x, function=results):
    """`function(model, x)` gives, fused, what a copy of the model gives unfused; so do their buffers."""
    twin = copy.deepcopy(model)
    assert_close(
        (function(model, x), dict(model.named_buffers())), (stock(function, twin, x), dict(twin.named_buffers()))
    )


def assert_same_story(story, mode="strict"):
    """`story()` builds a model, uses it, and returns tensors. They are the same in `mode` as with fusion off."""
    told = []
    for each in ("off", mode):
        torch.manual_seed(0)
        torch.compiler.reset()
        with bbkernels.fusion(each):
            told.append(story())
        assert told[-1] is not None
    assert_close(told[1], told[0])


def conv_relu(norm=False, **norm_options):
    middle = [nn.BatchNorm2d(8, **norm_options)] if norm or norm_options else []
    return trained(bbkernels.nn.FusedSequential(nn.Conv2d(3, 8, 3, padding=1), *middle, nn.ReLU()))


def small_image(channels=3):
    return randn(2, channels, 8, 8)


def unfused(model, x):
    """The names of the runs that fall back."""
    return [row.name for row in bbkernels.explain(model, x).rows if row.reason]
