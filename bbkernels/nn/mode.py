"""The fusion mode. Like PyTorch's backend flags it holds for the whole process, because autograd
and DataParallel run a model on threads of their own."""

import contextlib
import os
from collections.abc import Iterator

MODES = ("auto", "strict", "off")


class FusionError(RuntimeError):
    """In strict mode, layers that bbkernels recognises could not run on its kernels."""


class _Choice:
    def __init__(self, mode: str, source: str) -> None:
        if mode not in MODES:
            raise ValueError(f"{source} is {mode!r}; expected one of {', '.join(MODES)}")
        self.mode = mode


_choices = [_Choice(os.environ.get("BBKERNELS_FUSION") or "auto", "BBKERNELS_FUSION")]


def current_mode() -> str:
    return _choices[-1].mode


@contextlib.contextmanager
def fusion(mode: str) -> Iterator[None]:
    """Choose what happens inside a `with` block.

    "auto" fuses what it can. "strict" raises FusionError, with the reason, where a recognised run
    would use its stock children. "off" always uses them.
    """
    choice = _Choice(mode, "The fusion mode")
    _choices.append(choice)
    try:
        yield
    finally:
        _choices.remove(choice)
