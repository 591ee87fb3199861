"""Fuses what it recognises inside anyone's model."""

from typing import TypeVar

from torch import nn

from .dense import DenseBlock, SequentialDenseBlock
from .known import BLOCK, CONV, RELU, known
from .reader import Reader
from .runs import find_runs
from .sequential import FusedSequential, Transition

Model = TypeVar("Model", bound=nn.Module)
OURS = {kind.__name__: kind for kind in (DenseBlock, SequentialDenseBlock, FusedSequential, Transition)}


def gains(module: nn.Module) -> bool:
    """A sequence of nothing but a convolution and its norm, say, is better left as it is."""
    runs = find_runs(list(module._modules.items()), False, Reader())  # type: ignore[arg-type]
    return any(BLOCK in run.roles or (CONV in run.roles and RELU in run.roles) for run in runs)


def accelerate(model: Model) -> Model:
    """Give the containers that bbkernels vouches for its own classes, in place, and return the model.

    Parameters, buffers, hooks and `state_dict` keys stay as they are, and so does everything else.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes an nn.Module, but got a {type(model).__name__}")
    entry = known(type(model))
    if entry.becomes and (entry.kind != "sequence" or gains(model)):
        model.__class__ = OURS[entry.becomes]  # type: ignore[assignment]
    if entry.kind != "block":
        for child in model.children():
            accelerate(child)
    return model
