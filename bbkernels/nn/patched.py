"""A container of ours obeys a patch of `forward` on the class that it stands for."""

from torch import Tensor, nn

from ..mode import current_mode, refuse
from .dispatch import ContainerCall
from .known import STANDS_FOR


def call_patched(container: nn.Module, x: Tensor) -> Tensor:
    """Falls back to the patch, or raises in strict mode."""
    original = getattr(container, STANDS_FOR)
    if current_mode() != "off":
        reason = f"{original.__name__}.forward has been replaced"
        refuse(type(container).__name__, reason, ContainerCall(container).warns(x))
    out: Tensor = original.forward(container, x)
    return out
