"""Tells whether a class still computes what its package wrote: its methods, and the functions that they call.

A patch may come before our import, so there is no original to compare with. A function is judged by where it was
defined instead, which a wrapper cannot copy.
"""

import threading
from itertools import repeat
from operator import is_
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from .. import private
from .known import STANDS_FOR, UNKNOWN, known


def is_stock_function(function: Any, module: str, name: str) -> bool:
    if type(function) is BuiltinFunctionType:
        return function.__name__ == name
    if type(function) is not FunctionType or hasattr(function, "__wrapped__"):
        return False
    defined_in = function.__globals__.get("__name__")
    return function.__name__ == name and defined_in in (module, private.FUNCTIONAL_CLOSURES_MODULE)


def is_stock_method(kind: type, name: str, defined_as: str) -> bool:
    method = getattr(kind, name, None)
    return any(
        is_stock_function(method, base.__module__, defined_as)
        and method.__qualname__ == f"{base.__qualname__}.{defined_as}"  # type: ignore[union-attr]
        for base in kind.__mro__
    )


def functions_of(kind: type) -> list[tuple[ModuleType, str]]:
    """Each that a call of it runs, as a module and a name."""
    paths = [path.rpartition(".") for path in known(kind).functions]
    return [(torch if module == "torch" else torch.nn.functional, name) for module, _, name in paths]


def judge(kind: type) -> tuple[list[str], list[tuple[Any, str]]]:
    """What has been replaced, and the attributes that were looked at."""
    entry = known(kind)
    # Each method by its owner, its name, and the name under which it was defined.
    methods = [
        (kind, "__call__", private.MODULE_CALL_NAME),
        (nn.Module, private.CALL_IMPLEMENTATION, private.CALL_IMPLEMENTATION),
    ]
    methods += [(kind, name, name) for name in entry.methods]
    if original := getattr(kind, STANDS_FOR, None):
        methods.append((original, "forward", "forward"))
    elif issubclass(kind, nn.Sequential):  # its own forward may call this one
        methods.append((nn.Sequential, "forward", "forward"))
    # Some releases of a package lack a helper.
    methods = [(owner, name, first) for owner, name, first in methods if hasattr(owner, name)]
    functions = functions_of(kind)
    replaced = [f"{owner.__name__}.{name}" for owner, name, first in methods if not is_stock_method(owner, name, first)]
    for module, name in functions:
        if not is_stock_function(getattr(module, name), module.__name__, name):
            replaced.append(f"{module.__name__}.{name}")
    return replaced, [(owner, name) for owner, name, _ in methods] + functions


class Verdicts:
    """They hold for as long as each attribute that they rest on is the object that it was."""

    def __init__(self) -> None:
        self._replaced: dict[type, list[str]] = {}
        self._looked_at: dict[tuple[Any, str], Any] = {}
        self._columns: tuple[tuple[Any, ...], ...] = ((), (), ())  # the same as owners, names and values
        self._lock = threading.Lock()

    def hold(self) -> bool:
        owners, names, values = self._columns
        return all(map(is_, map(getattr, owners, names, repeat(None)), values))

    def replaced(self, kind: type) -> list[str]:
        with self._lock:
            if kind not in self._replaced:
                self._replaced[kind], attributes = judge(kind)
                self._looked_at = {attribute: getattr(*attribute) for attribute in attributes} | self._looked_at
                owners, names = zip(*self._looked_at, strict=True)
                self._columns = (owners, names, tuple(self._looked_at.values()))
            return self._replaced[kind]


_verdicts = Verdicts()


def current_verdicts() -> Verdicts:
    """A new object whenever code that has been judged is replaced."""
    global _verdicts
    if not _verdicts.hold():
        _verdicts = Verdicts()
    return _verdicts


def why_not_stock(kind: type) -> str | None:
    """For a class that `known` lists."""
    if not torch.compiler.is_dynamo_compiling():
        return _why_not_stock(kind)
    # Handling the functions makes Dynamo guard them, as it does in a stock model, which calls them.
    return _why_not_stock(kind, *[getattr(*place) for place in functions_of(kind)])


@private.constant_when_compiled
def _why_not_stock(kind: type, *guarded: Any) -> str | None:
    replaced = current_verdicts().replaced(kind)
    return f"{replaced[0]} has been replaced" if replaced else None


_stock_forwards: dict[type, Any] = {}


@private.constant_when_compiled
def keeps_forward(kind: Any) -> bool:
    """Whether this one method is as its package wrote it. Containers ask on every call."""
    if _stock_forwards.get(kind) is kind.forward:
        return True
    if known(kind) is UNKNOWN or not is_stock_method(kind, "forward", "forward"):
        return False
    _stock_forwards[kind] = kind.forward
    return True


@private.constant_when_compiled
def has_stock_forward(kind: type) -> bool:
    """A quicker test than `why_not_stock`, for a container whose children are judged apart."""
    return keeps_forward(kind) and keeps_forward(getattr(kind, STANDS_FOR, None) or kind)
