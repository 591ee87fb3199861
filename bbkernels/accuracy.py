"""The accuracy rule: against float64, at most twice stock PyTorch's error plus a few roundings."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .kernels.backend import Precision
from .kernels.runtime.gpu import gpu_of
from .mode import fusion

ROUNDINGS = 4


def relative_error(got: Tensor, exact: Tensor) -> float:
    return ((got.double() - exact.double()).norm() / exact.double().norm().clamp_min(1e-300)).item()


def floor_of(dtype: torch.dtype, tf32: bool = False) -> float:
    """A few roundings. TF32 has float16's digits."""
    return ROUNDINGS * torch.finfo(torch.float16 if tf32 else dtype).eps / 2


@dataclass(frozen=True)
class Verdict:
    name: str
    ours: float
    stock: float
    floor: float

    @property
    def passed(self) -> bool:
        return self.ours <= 2 * self.stock + self.floor

    def __str__(self) -> str:
        return (
            f"{self.name:22} error {self.ours:.1e}, PyTorch's {self.stock:.1e}  {'ok' if self.passed else 'MISMATCH'}"
        )


def autocast(device: torch.device, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, dtype, enabled=dtype not in (None, torch.float32))


def projection(out: Tensor) -> Tensor:
    """A loss whose gradient is the same seeded noise in every precision."""
    noise = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    return (out * noise.to(out)).sum()


def observe(
    model: nn.Module, x: Tensor, dtype: torch.dtype | None, loss: Callable[[Tensor], Tensor] | None
) -> dict[str, Tensor]:
    """One call's results. ReLUs flip between precisions, so all the weights' gradients count as one."""
    x = x.detach().requires_grad_(x.requires_grad)
    with autocast(x.device, dtype), torch.set_grad_enabled(loss is not None):
        out = model(x)
    if loss:
        loss(out).backward()
    groups = {
        "output": [out.detach()],
        "input gradient": [x.grad],
        "weight gradients": [weight.grad for weight in model.parameters()],
        "running statistics": [buffer for buffer in model.buffers() if model.training and buffer.is_floating_point()],
    }
    present = {name: [t.double().flatten() for t in tensors if t is not None] for name, tensors in groups.items()}
    return {name: torch.cat(tensors) for name, tensors in present.items() if tensors}


def judge(
    model: nn.Module,
    x: Tensor,
    dtype: torch.dtype | None = None,
    loss: Callable[[Tensor], Tensor] | None = None,
    mode: str = "strict",
) -> tuple[Tensor, list[Verdict]]:
    """Our flattened output, and a verdict on each result. `dtype` is autocast's; a `loss` adds gradients."""
    with fusion(mode):
        ours = observe(copy.deepcopy(model), x, dtype, loss)
    with fusion("off"):
        stock = observe(copy.deepcopy(model), x, dtype, loss)
        exact = observe(copy.deepcopy(model).double(), x.double(), None, loss)
    precision = Precision.now(dtype or x.dtype, autocast=False)
    floor = floor_of(precision.dtype, precision.tf32 and gpu_of(x.device) is not None)
    errors = [[relative_error(results[name], exact[name]) for results in (ours, stock)] for name in exact]
    return ours["output"], [Verdict(name, *pair, floor) for name, pair in zip(exact, errors, strict=True)]  # type: ignore[call-arg]
