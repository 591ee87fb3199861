"""The fusion mode. Like PyTorch's backend flags it holds for the whole process, because autograd
and DataParallel run a model on threads of their own."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator

from .private import constant_when_compiled

MODES = ("auto", "strict", "off")


class FusionError(RuntimeError):
    """In strict mode, layers that bbkernels recognises could not run on its kernels."""


class FusionWarning(UserWarning):
    """In auto mode on a GPU, layers that bbkernels recognises run on PyTorch's operators. Once for each reason."""


class _Choice:
    def __init__(self, mode: str, source: str) -> None:
        if mode not in MODES:
            raise ValueError(f"{source} is {mode!r}; expected one of {', '.join(MODES)}")
        self.mode = mode


_choices = [_Choice(os.environ.get("BBKERNELS_FUSION") or "auto", "BBKERNELS_FUSION")]


def current_mode() -> str:
    return _choices[-1].mode


@functools.lru_cache(1024)
def warn_once(reason: str) -> None:
    warnings.warn(
        f"bbkernels falls back to PyTorch's slower operators: {reason}. bbkernels.explain(model, x) shows where",
        FusionWarning,
        stacklevel=1,
    )


@constant_when_compiled
def _warn(reason: str) -> None:
    """Under torch.compile this runs while the model is traced."""
    warn_once(reason)


def refuse(what: str, reason: str, warn: bool) -> None:
    """Called before `what` falls back."""
    if current_mode() == "strict":
        raise FusionError(f"Cannot fuse {what}: {reason}. Use fusion('auto') to fall back")
    if warn:
        _warn(reason)


@contextlib.contextmanager
def fusion(mode: str) -> Iterator[None]:
    """Choose how layers run inside a `with` block, on all threads.

    Args:
        mode: "auto" fuses what it can, and on a GPU warns of the rest. "strict" raises FusionError, with the
            reason, where a recognised run would use its stock children. "off" always uses them.
    """
    choice = _Choice(mode, "The fusion mode")
    _choices.append(choice)
    try:
        yield
    finally:
        _choices.remove(choice)
