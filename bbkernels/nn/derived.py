"""The classes that `accelerate` makes: each derives from a container of ours and from the class that it replaces."""

import inspect
from abc import ABCMeta
from functools import cache
from typing import Any, Generic

from torch import nn

from .dense import DenseBlock, SequentialDenseBlock
from .known import DERIVED_MODULE, STANDS_FOR, known
from .sequential import FusedSequential, Transition

OURS = {kind.__name__: kind for kind in (DenseBlock, SequentialDenseBlock, FusedSequential, Transition)}
#: With one of these a class makes, copies or registers its instances or subclasses in a way of its own.
CLASS_PROTOCOLS = ("__new__", "__init_subclass__", "__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__")


def can_derive(original: type) -> bool:
    """Whether we have a container for it, and a subclass of it would behave as it does."""
    if not known(original).becomes or type(original) not in (type, ABCMeta):
        return False
    bases = [base for base in original.__mro__ if base not in (*nn.Module.__mro__, Generic)]
    return not any(name in vars(base) for base in bases for name in CLASS_PROTOCOLS)


@cache
def fused_class(original: Any) -> Any:
    """Ours comes first among its bases, and gives `forward`. The original gives its name and everything else."""
    if original is nn.Sequential:
        return FusedSequential
    members = {
        STANDS_FOR: original,
        "__module__": DERIVED_MODULE,
        "__doc__": original.__doc__,
        "__init__": original.__init__,
        "__reduce_ex__": reduce_to_original,
        # TorchScript reads attributes' types from the first base that declares any, which would be ours.
        "__annotations__": next(filter(None, map(inspect.get_annotations, original.__mro__)), {}),
    }
    return type(original.__name__, (OURS[str(known(original).becomes)], original), members)


def reduce_to_original(module: nn.Module, protocol: int) -> Any:
    """A derived class cannot be imported, so a pickle or a copy names the original, and derives from it again."""
    usual: Any = object.__reduce_ex__(module, max(protocol, 2))
    if type(module).__module__ != DERIVED_MODULE:  # a further subclass has a name of its own
        return usual
    _, _, *state = usual
    return empty_module, (getattr(module, STANDS_FOR),), *state


def empty_module(original: Any) -> Any:
    """Pickles name this function, so it must keep its name and its place.

    The original may have gained a `forward` of its own since the pickle was written. It is then used as it is.
    """
    kind = fused_class(original) if can_derive(original) else original
    return kind.__new__(kind)
