"""What `explain` suggests for layers that are not fused."""

from collections.abc import Sequence

from torch import Tensor, nn

from .acceleration import would_change
from .known import CONV, STANDS_FOR, known
from .reader import Reader
from .runs import TOO_MANY_WEIGHTS
from .settings import Settings
from .stock import why_not_stock

NO_KERNEL = "nothing, short of changing the layer: no kernel takes it"
NO_GAIN = "nothing: PyTorch serves it best"
LARGE_WEIGHT = "reordering its large weight would cost more than fusing saves"
NO_RELU = "it has no ReLU to be fused with, or is depthwise, so fusing would only add passes over memory"
IN_A_SEQUENCE = "put it with its BN and ReLU in a bbkernels.nn.FusedSequential, and call that whole"
#: By a phrase of the reason. The first that matches counts.
ADVICE = {
    LARGE_WEIGHT: NO_GAIN,
    NO_RELU: NO_GAIN,
    "compiled as a whole": "call bbkernels.accelerate(model) before compiling it, or move the layers out of there",
    "the backend does not fuse": NO_KERNEL,
    "changed in place": "use the form of that method without the underscore",
    "could not be compiled": "mend what the error names; `python -m bbkernels info` shows the installation",
    "has a hook": "remove the hook, or move it to a block or a transition; FeatureExtractor gives feature maps",
    "has been replaced": "undo the patch while this model runs",
    "has its own": "delete that attribute from the module",
    "own operators": "call the model outside that mode or transform, on a plain tensor",
    "NVIDIA GPU": "move the model and its input to an NVIDIA GPU",
    "the kernels need sm_75": "use a GPU from sm_75 on",
    "bfloat16 needs": "use float16 or float32",
    "Triton is not": "install Triton",
    "bfloat16": "use float16, bfloat16 or float32",
    "mutable value": "give that attribute as a number or a tuple",
    "the input": "pass a batch of images as a floating-point tensor",
    "2^30": "use a smaller batch",
    " is a ": "use the stock layer there: PyTorch's convolution, BN, ReLU or pool",
}


def advice_for_run(reason: str) -> str:
    return next((advice for phrase, advice in ADVICE.items() if phrase in reason), NO_KERNEL)


def why_outside(callers: Sequence[nn.Module], weight: Tensor) -> tuple[str, str]:
    """The reason and the advice, for a convolution that belongs to no run. `callers` starts with the innermost."""
    conv = callers[0] if callers else None
    if isinstance(conv, nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d):
        return "it is a transposed convolution", NO_KERNEL
    if conv is None or known(type(conv)).role != CONV:
        stock = f"nn.Conv{weight.dim() - 2}d"
        return f"it is not called through a stock {stock}", f"make it an {stock}, {IN_A_SEQUENCE}"
    if isinstance(reason := Settings("it", conv, known(type(conv)), Reader()).form(), str):
        return reason, NO_KERNEL
    if weight.numel() >= TOO_MANY_WEIGHTS:
        return LARGE_WEIGHT, NO_GAIN
    for container in callers[1:4]:
        if getattr(container, STANDS_FOR, None) and (patch := why_not_stock(type(container))):
            return patch, advice_for_run(patch)
    if any(map(would_change, callers[1:3])):
        return "its container is not one of ours", "call bbkernels.accelerate(model)"
    if len(callers) > 1 and known(type(callers[1])).kind in ("sequence", "single_run"):
        return NO_RELU, NO_GAIN
    return "it is called by itself, outside a container that we fuse", IN_A_SEQUENCE
