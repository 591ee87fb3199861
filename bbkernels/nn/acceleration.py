"""Fuses what it recognises inside anyone's model."""

from typing import TypeVar

from torch import nn

from .. import private
from .derived import can_derive, fused_class
from .known import BLOCK, CONV, RELU, known
from .reader import Reader
from .runs import Run, find_runs, worth_fusing
from .stock import why_not_stock

Model = TypeVar("Model", bound=nn.Module)


def gains(run: Run) -> bool:
    """A convolution with nothing but its norm, say, is better left as it is."""
    return BLOCK in run.roles or (CONV in run.roles and RELU in run.roles and worth_fusing([run]))


def would_change(module: nn.Module) -> bool:
    """Not if its class is patched, since it could only fall back."""
    kind = type(module)
    if not can_derive(kind) or private.WHY_UNSUPPORTED or why_not_stock(kind):
        return False
    return known(kind).kind != "sequence" or any(map(gains, find_runs(private.children_of(module), False, Reader())))


def accelerate(model: Model) -> Model:
    """Fuse the containers that bbkernels vouches for, in place, and return the model.

    Each gets a subclass of its class, with our `forward`. Parameters, buffers, hooks and `state_dict` keys stay as they
    are, and so does everything else.

    Args:
        model: any module. Its dense blocks, transitions and sequences of convolutions are fused, at any depth.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes an nn.Module, but got a {type(model).__name__}")
    original: type = type(model)
    if would_change(model):
        model.__class__ = fused_class(original)
    if known(original).kind != "block":
        for child in model.children():
            accelerate(child)
    return model
