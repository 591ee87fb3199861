"""What `explain` suggests for layers that are not fused."""

from collections.abc import Sequence

from torch import Tensor, nn

from .acceleration import would_change
from .known import CONV, STANDS_FOR
from .reader import Reader
from .runs import why_not_configured
from .stock import why_not_stock

NO_KERNEL = "nothing, short of changing the layer: no kernel takes it"
IN_A_SEQUENCE = "put it with its BN and ReLU in a bbkernels.nn.FusedSequential, and call that whole"
#: By a phrase of the reason. The first that matches counts.
ADVICE = {
    "could not be compiled": "mend what the error names; `python -m bbkernels info` shows the installation",
    "has a hook": "remove the hook, or move it to a block or a transition; FeatureExtractor gives feature maps",
    "has been replaced": "undo the patch while this model runs",
    "has its own": "delete that attribute from the module",
    "own operators": "call the model outside that mode or transform, on a plain tensor",
    "NVIDIA GPU": "move the model and its input to an NVIDIA GPU",
    "the kernels need sm_80": "use a GPU from sm_80 on",
    "Triton is not": "install Triton",
    "bfloat16": "use float16, bfloat16 or float32",
    "mutable value": "give that attribute as a number or a tuple",
    "the input": "pass a batch of images as a floating-point tensor",
    "2^30": "use a smaller batch",
    " is a ": "use the stock layer there: nn.Conv2d, nn.BatchNorm2d, nn.ReLU or a pool",
}


def advice_for_run(reason: str) -> str:
    return next((advice for phrase, advice in ADVICE.items() if phrase in reason), NO_KERNEL)


def why_outside(callers: Sequence[nn.Module], weight: Tensor) -> tuple[str, str]:
    """The reason and the advice, for a convolution that belongs to no run. `callers` starts with the innermost."""
    if weight.dim() != 4 or (callers and isinstance(callers[0], nn.ConvTranspose2d)):
        return "it is not a plain 2-D convolution", NO_KERNEL
    if not callers or type(callers[0]) is not nn.Conv2d:
        return "it is not called through a stock nn.Conv2d", f"make it an nn.Conv2d, {IN_A_SEQUENCE}"
    if reason := why_not_configured(CONV, "it", callers[0], Reader()):
        return reason, NO_KERNEL
    for container in callers[1:4]:
        if getattr(container, STANDS_FOR, None) and (reason := why_not_stock(type(container))):
            return reason, advice_for_run(reason)
    if any(map(would_change, callers[1:3])):
        return "its container is not one of ours", "call bbkernels.accelerate(model)"
    return "it is called by itself, outside a container that we fuse", IN_A_SEQUENCE
