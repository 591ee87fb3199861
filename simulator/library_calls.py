"""cuDNN is not simulated. PyTorch's CPU operators do its work, and are charged the least that it could cost."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from bbkernels import private

from .counted import Counted


@torch.library.impl("aten::cudnn_convolution_relu", "cpu")
def convolution_relu(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    return F.conv2d(x, weight, bias, *geometry).relu_()


def convolution_flops(x: Sequence[int], weight: Sequence[int], *_: Any, out_shape: Sequence[int], **__: Any) -> int:
    return 2 * math.prod(out_shape) * math.prod(weight[1:])


def call_and_count(function: Callable[..., Tensor], *arguments: Any) -> tuple[Tensor, dict[str, int]]:
    """The result, and as its counts the FLOPs and one pass over each operand and the result."""
    formulas = {torch.ops.aten.cudnn_convolution_relu: convolution_flops}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        result = function(*arguments)
    moved = sum(tensor.nbytes for tensor in (*arguments, result) if isinstance(tensor, Tensor))
    return result, {"flops": counter.get_total_flops(), "dram_bytes": moved, "l2_bytes": moved}


class OperatorCounter(private.DispatchMode):
    """Charges each operator that makes a tensor as one launch, and one pass over its operands and results."""

    def __init__(self, work: list[Counted]) -> None:
        super().__init__()
        self._work = work

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            moved = sum(leaf.nbytes for leaf in private.tree_leaves((args, out)) if isinstance(leaf, Tensor))
            self._work.append(Counted(str(operator), {"dram_bytes": moved}, None))
        return out
