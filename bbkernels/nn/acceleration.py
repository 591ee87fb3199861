"""Fuses what it recognises inside anyone's model."""

from typing import TypeVar

from torch import nn

from .. import private
from .dense import DenseBlock, SequentialDenseBlock
from .known import BLOCK, CONV, RELU, known
from .reader import Reader
from .runs import find_runs
from .sequential import FusedSequential, Transition
from .stock import why_not_stock

Model = TypeVar("Model", bound=nn.Module)
OURS = {kind.__name__: kind for kind in (DenseBlock, SequentialDenseBlock, FusedSequential, Transition)}


def gains(module: nn.Module) -> bool:
    """A sequence of nothing but a convolution and its norm, say, is better left as it is."""
    runs = find_runs(private.children_of(module), False, Reader())
    return any(BLOCK in run.roles or (CONV in run.roles and RELU in run.roles) for run in runs)


def would_change(module: nn.Module) -> bool:
    """Not if its class is patched, since another class would lose the patch."""
    entry = known(type(module))
    if not entry.becomes or private.WHY_UNSUPPORTED or why_not_stock(type(module)):
        return False
    return entry.kind != "sequence" or gains(module)


def accelerate(model: Model) -> Model:
    """Give the containers that bbkernels vouches for its own classes, in place, and return the model.

    Parameters, buffers, hooks and `state_dict` keys stay as they are, and so does everything else.

    Args:
        model: any module. Its dense blocks, transitions and sequences of convolutions are fused, at any depth.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes an nn.Module, but got a {type(model).__name__}")
    entry = known(type(model))
    if would_change(model):
        model.__class__ = OURS[str(entry.becomes)]  # type: ignore[assignment]
    if entry.kind != "block":
        for child in model.children():
            accelerate(child)
    return model
