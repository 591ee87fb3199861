"""The functions and methods that compute a layer, each as the module that would make the same call.

A form has the signature of its function. Tensors among its arguments are nodes, and the others are plain values.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from .. import private
from .frozen import FrozenStandIn, frozen_batch_norm
from .nodes import value_of

PADDINGS = {
    "constant": "ConstantPad",
    "reflect": "ReflectionPad",
    "replicate": "ReplicationPad",
    "circular": "CircularPad",
}


class Form(NamedTuple):
    kind: type[nn.Module]
    image: Node
    rank: int | None  # the dimensions after batch and channels, or None for any
    attributes: dict[str, Any]


def each(value: Any, rank: int) -> Any:
    """3 or (3,) as (3, 3)."""
    if isinstance(value, int):
        return (value,) * rank
    return value * rank if isinstance(value, tuple) and len(value) == 1 else value


def rank_of(image: Node) -> int:
    """The nearest that a layer can have."""
    dimensions: int = value_of(image).dim()
    return min(max(dimensions - 2, 1), 3)


def convolution(
    rank: int,
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Form:
    filters, channels, *size = map(int, value_of(weight).shape)
    attributes = {
        "weight": weight,
        "bias": bias,
        "in_channels": channels * groups,
        "out_channels": filters,
        "kernel_size": tuple(size),
        "stride": each(stride, rank),
        "padding": each(padding, rank),
        "dilation": each(dilation, rank),
        "groups": groups,
        "padding_mode": "zeros",  # in any other mode, a module calls F.pad first
    }
    return Form(getattr(nn, f"Conv{rank}d"), input, rank, attributes)


def batch_norm(
    input: Node,
    running_mean: Node | None,
    running_var: Node | None,
    weight: Node | None = None,
    bias: Node | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Form:
    attributes = {
        "weight": weight,
        "bias": bias,
        "running_mean": running_mean,
        "running_var": running_var,
        "num_batches_tracked": None,
        "track_running_stats": running_mean is not None,
        "training": training,
        "momentum": momentum,
        "eps": eps,
    }
    rank = rank_of(input)
    return Form(getattr(nn, f"BatchNorm{rank}d"), input, rank, attributes)


def builtin_batch_norm(
    input: Node,
    weight: Node | None,
    bias: Node | None,
    running_mean: Node | None,
    running_var: Node | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Form:
    return batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def frozen_norm(input: Node, **attributes: Any) -> Form:
    return Form(FrozenStandIn, input, 2, attributes | {"training": False})


def padding(input: Node, pad: tuple[int, ...], mode: str = "constant", value: float | None = None) -> Form:
    rank = rank_of(input)
    amounts = pad + (0,) * (2 * rank - len(pad))
    return Form(getattr(nn, f"{PADDINGS[mode]}{rank}d"), input, rank, {"padding": amounts, "value": value or 0})


def relu(input: Node, inplace: bool = False) -> Form:
    return Form(nn.ReLU, input, None, {"inplace": inplace})


def window(rank: int, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool) -> dict[str, Any]:
    sizes = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
    return {name: each(size, rank) for name, size in sizes.items()} | {"ceil_mode": ceil_mode}


def max_pool(
    rank: int,
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Form:
    attributes = window(rank, kernel_size, stride, padding, ceil_mode)
    attributes |= {"dilation": each(dilation, rank), "return_indices": return_indices}
    return Form(getattr(nn, f"MaxPool{rank}d"), input, rank, attributes)


def average_pool(
    rank: int,
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Form:
    attributes = window(rank, kernel_size, stride, padding, ceil_mode)
    attributes |= {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return Form(getattr(nn, f"AvgPool{rank}d"), input, rank, attributes)


def adaptive_pool(rank: int, input: Node, output_size: Any) -> Form:
    return Form(getattr(nn, f"AdaptiveAvgPool{rank}d"), input, rank, {"output_size": each(output_size, rank)})


def dropout(rank: int | None, input: Node, p: float = 0.5, training: bool = True, inplace: bool = False) -> Form:
    """With a rank, it drops whole channels."""
    kind = getattr(nn, f"Dropout{rank}d") if rank else nn.Dropout
    return Form(kind, input, rank, {"p": p, "training": training, "inplace": inplace})


#: By a node's target, which for a method is its name.
FORMS: dict[Any, Callable[..., Form]] = {
    F.batch_norm: batch_norm,
    torch.batch_norm: builtin_batch_norm,
    frozen_batch_norm: frozen_norm,
    F.pad: padding,
    private.builtin_pad: padding,
    F.dropout: partial(dropout, None),
    **dict.fromkeys((F.relu, torch.relu, torch.Tensor.relu, "relu"), relu),
    **dict.fromkeys((torch.relu_, torch.Tensor.relu_, "relu_"), partial(relu, inplace=True)),
}
for _rank in (1, 2, 3):
    FORMS |= {
        getattr(torch, f"conv{_rank}d"): partial(convolution, _rank),
        getattr(torch, f"max_pool{_rank}d"): partial(max_pool, _rank),
        getattr(F, f"max_pool{_rank}d"): partial(max_pool, _rank),
        getattr(F, f"avg_pool{_rank}d"): partial(average_pool, _rank),
        getattr(F, f"adaptive_avg_pool{_rank}d"): partial(adaptive_pool, _rank),
        getattr(F, f"dropout{_rank}d"): partial(dropout, _rank),
    }
