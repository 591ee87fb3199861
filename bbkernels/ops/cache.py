"""Keeps programs, since recording one costs ten times a call."""

import functools
import weakref
from typing import Any

from torch import Tensor

from ..kernels.backend import Backend, Precision
from ..kernels.chip import Chip
from ..kernels.runtime.recording import Layout
from .program import MOST_PROGRAMS, Program, Signature, program_for
from .shapes import Described

_caches: "weakref.WeakSet[ProgramCache]" = weakref.WeakSet()


class ProgramCache:
    """One chain's latest programs, which go when its model does.

    Behind it `program_for` keeps the latest of all chains, for containers that are made anew on each call: slices,
    and DataParallel's replicas.
    """

    def __init__(self) -> None:
        self.find = functools.lru_cache(MOST_PROGRAMS)(shared_program)
        _caches.add(self)


def shared_program(
    signature: Signature,
    x: tuple[Any, ...],
    precision: Precision,
    chip: Chip | None,
    grad: bool,
    separate_outputs: bool = False,
) -> Program:
    """`x` is as `facts_of` gives it. The arguments are plain, since they are hashed on every call."""
    shape, strides, dtype, device, requires_grad = x
    described = Described(Layout(tuple(shape), tuple(strides), dtype), device, requires_grad)
    return program_for(signature, described, Backend(device, precision, chip, separate_outputs), grad)


def facts_of(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.device, x.requires_grad


def forget_programs() -> None:
    """For tools and tests that change how programs are built."""
    program_for.cache_clear()
    for cache in list(_caches):
        cache.find.cache_clear()
