"""Decides, on every call, what serves each run of a container: kernels or its stock children."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from ..kernels.backend import Backend, Precision
from ..kernels.gpu import chip_of, why_no_kernels
from ..ops import library
from ..ops.program import Program, program_for
from ..ops.shapes import Described
from ..ops.steps import Conv, units
from .chain import Chain
from .known import BLOCK
from .memo import remembered
from .mode import FusionError, current_mode
from .reader import Children
from .runs import Part, Run, block_run, find_runs

MOST_PIXELS = 2**30
Format = torch.memory_format | None

#: Told of the container, its runs, and then the program that served them or the reason none did.
Observer = Callable[[nn.Module, Sequence[Run], Program | str | None], None]
observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def being_traced(x: Any) -> bool:
    """Exporters and tracers get the stock children, and so plain operators."""
    # Not is_exporting(), which Dynamo 2.11 takes to be true under torch.compile as well.
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing() or isinstance(x, torch.fx.Proxy)


def being_transformed() -> bool:
    """By torch.func or forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def why_not_input(x: Any) -> str | None:
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_nested or x.dim() != 4:
        return "the input is not a dense tensor of 4 dimensions"
    if not x.is_floating_point():
        return f"the input is in {x.dtype}"
    if x.shape[0] * x.shape[2] * x.shape[3] > MOST_PIXELS:
        return "the batch has more than 2^30 pixels"
    if torch.compiler.is_compiling():
        return None
    if being_transformed():
        return "torch.func and forward-mode AD need PyTorch's own operators"
    if torch._C._len_torch_dispatch_stack() or type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return "a dispatch mode or a tensor subclass needs to see PyTorch's own operators"
    return "the input is on the meta device" if x.is_meta else None


def why_not_tensors(chain: Chain, tensors: list[Tensor]) -> str | None:
    for tensor in tensors:
        if type(tensor) not in (Tensor, nn.Parameter):
            return f"a weight is a {type(tensor).__name__}"
        if tensor.layout != torch.strided or (tensor.dim() == 1 and not tensor.is_contiguous()):
            return "a weight is not dense"
    for unit in units(*chain.steps):
        if isinstance(unit, Conv) and tuple(tensors[unit.weight].shape[2:]) != (unit.size, unit.size):
            return "a convolution's weight does not have its kernel_size"
    return None


def call_stock(run: Run, x: Any, stock: Callable[[Any], Any] | None) -> Any:
    for part in run.parts:
        if part.role == BLOCK:
            x = (stock or getattr(part.module, "stock_forward", part.module))(x)
        elif not part.inner:
            x = part.module(x)
    return x


class Call:
    """One call of a container. `stock` stands in for its children if it is a dense block."""

    def __init__(self, container: nn.Module, stock: Callable[[Any], Any] | None = None) -> None:
        self.container, self.stock = container, stock

    def _report(self, runs: Sequence[Run], outcome: Program | str | None) -> None:
        if not torch.compiler.is_compiling() and (notify := observer.get()):
            notify(self.container, runs, outcome)

    def _refuse(self, runs: Sequence[Run], reason: str | None) -> None:
        if reason and current_mode() == "strict":
            name = runs[0].parts[0].name or type(self.container).__name__
            raise FusionError(f"Cannot fuse {name} ({runs[0].description}): {reason}. Use fusion('auto') to fall back")
        self._report(runs, reason)

    def fall_back(self, runs: Sequence[Run], reason: str | None, x: Any) -> Any:
        self._refuse(runs, reason)
        for run in runs:
            x = call_stock(run, x, self.stock)
        return x

    def segments(self, segments: Sequence[Chain | Run], x: Any, owed: Format = None) -> tuple[Any, Format]:
        """The output, and the memory format that it is still owed. So may the input be."""
        for segment in segments:
            if isinstance(segment, Run):
                x, owed = self.fall_back([segment], segment.reason, formatted(x, owed)), None
            elif (reason := why_not_input(x)) or x.shape[0] == 0:
                x, owed = self.fall_back(segment.runs, reason, formatted(x, owed)), None
            elif type(x) is not Tensor and not torch.compiler.is_compiling() and has_torch_function_unary(x):
                # The subclass wraps our result as it would an operator's.
                x = handle_torch_function(self._unwrapped, (x,), x, segment)
            else:
                x, owed = self._chain(segment, x, owed)
        return x, owed

    def _unwrapped(self, x: Tensor, chain: Chain) -> Any:
        return formatted(*self._chain(chain, x, None))

    def _chain(self, chain: Chain, x: Tensor, owed: Format) -> tuple[Tensor, Format]:
        tensors, precision, compiling = chain.tensors(), Precision.of(x), torch.compiler.is_compiling()
        signature = None if compiling else chain.signer.remembered(tensors)
        reason = None if signature else why_not_tensors(chain, tensors)
        no_kernels = why_no_kernels(x.device, precision.dtype)
        if reason or (no_kernels and (compiling or not chain.recomputes)):
            return self.fall_back(chain.runs, reason or no_kernels, formatted(x, owed)), None
        if compiling:
            return library.run_chain(chain.steps, x, tensors, precision), None
        if no_kernels:
            self._refuse(chain.runs, f"{no_kernels}, so the shared buffer runs on PyTorch's operators")
        backend = Backend(x.device, precision, None if no_kernels else chip_of(x.device))
        program = program_for(
            signature or chain.signer.sign(tensors), Described.of(x), backend, torch.is_grad_enabled()
        )
        out = program(x, tensors)
        if not no_kernels:
            self._report(chain.runs, program)
        return out, owed or program.output_format


def formatted(x: Any, owed: Format) -> Any:
    return x if owed is None else x.contiguous(memory_format=owed)


def bypassed(x: Any) -> bool:
    return current_mode() == "off" or being_traced(x)


def run_stage(
    container: nn.Module, name: str, children: Children, x: Any, owed: Format, whole: bool = False
) -> tuple[Any, Format]:
    """One of the sequences that a container runs in turn."""
    segments = remembered(container, name, children, lambda reader: find_runs(children, whole, reader))
    return Call(container).segments(segments, x, owed)


def run_sequence(container: nn.Module, children: Children, x: Any, whole: bool = False) -> Any:
    return formatted(*run_stage(container, "", children, x, None, whole))


def run_block(block: Any, x: Any, concatenates: bool) -> Any:
    children = list(block._modules.items())
    # The part leaves the block out, or the memo would keep its own container alive.
    segments = remembered(
        block, "", children, lambda reader: [block_run(Part(BLOCK, "", None), children, concatenates, reader)]
    )
    return formatted(*Call(block, block.stock_forward).segments(segments, x))
