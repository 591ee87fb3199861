"""An op's forward or backward pass as a test bench: its inputs, and the check that a candidate computes the same."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..accuracy import floor_of
from ..kernels.runtime.plan import Plan
from ..kernels.runtime.recording import Layout
from ..ops.op import Op, conform

#: Float32 sums in another order differ by many units, so a nudge is never smaller than this.
LEAST_NUDGE = 2.0**-16
#: A candidate may differ from the default by so many times what a nudge of the input does.
MARGIN = 4
PIECE_ELEMENTS = 2**23  # that are compared at a time, since float64 copies of a whole buffer might not fit


def poisoned(layout: Layout, device: torch.device | str) -> Tensor:
    """Full of NaN, so that what a candidate leaves unwritten cannot hold the last one's right answer."""
    tensor = layout.empty(device)
    torch.empty(0, dtype=torch.uint8, device=device).set_(tensor.untyped_storage()).fill_(255)
    return tensor


def distance(got: Tensor, want: Tensor) -> float:
    """The relative error, or for a pool's winners the share that differ. NaN must be in the same places."""
    if not want.is_floating_point():
        return int((got != want).count_nonzero()) / want.numel()
    if not torch.equal(got.isfinite(), want.isfinite()):
        return float("inf")
    squared_error = squared_size = 0.0
    rows = max(1, len(want) * PIECE_ELEMENTS // want.numel())
    for pieces in zip(got.split(rows), want.split(rows), strict=True):
        ours, theirs = (piece.double().nan_to_num(0, 0, 0) for piece in pieces)
        squared_error += float((ours - theirs).square_().sum())
        squared_size += float(theirs.square_().sum())
    return math.sqrt(squared_error / max(squared_size, 1e-300))


def describe_result(name: Any) -> str:
    if isinstance(name, int):
        return "a parameter's gradient"
    if isinstance(name, tuple) and name[0] == "map":
        return "a feature map"
    return {"out": "the output", "x": "the input's gradient"}.get(name, "what the op saves")


class Pass:
    """Its images are seeded noise, since an example input is often zeros, which hide faults and run faster."""

    def __init__(self, op: Op, weights: Sequence[Tensor], backward: bool) -> None:
        self.backend = op.backend
        self.schedule = op.backward_schedule if backward else op.forward_schedule
        self.layouts = list(op.saved_layouts.values()) if backward else op.input_layouts
        self.backward = backward
        #: The positions of the inputs that are noise: the gradients, or x.
        self.noisy = range(len(self.layouts))[-op.output_count :] if backward else range(1)
        self._op = op
        self._weights = weights

    def noise(self, layout: Layout, seed: int) -> Tensor:
        device = self.backend.device
        return layout.empty(device).normal_(generator=torch.Generator(device).manual_seed(seed))

    def make_inputs(self) -> list[Tensor]:
        op = self._op
        inputs = [self.noise(op.input_layouts[0], seed=0), *self._weights, *op.draw_masks()]
        if self.backward:
            gradients = [self.noise(self.layouts[i], seed=1) for i in self.noisy]
            inputs = [*op.to_save(inputs, op.forward(inputs)), *gradients]
        return list(map(conform, inputs, self.layouts))


class Check:
    """Holds candidates to the default's results.

    Two right answers round differently, and a deep op magnifies that. How much is measured: by the default on an input
    that has been nudged by one rounding.
    """

    def __init__(self, bench: Pass, default: Plan, inputs: list[Tensor]) -> None:
        precision = bench.backend.precision
        rounding = max(floor_of(precision.dtype, precision.tf32), LEAST_NUDGE)
        nudged = list(inputs)
        for i in bench.noisy:
            nudged[i] = bench.noise(bench.layouts[i], seed=2).mul_(rounding / 4).add_(inputs[i])
        self._inputs = inputs
        self._expected = default(inputs, poisoned)
        sensitivities = map(distance, default(nudged, poisoned), self._expected)
        # Where the nudge alone makes a value overflow, it says nothing of the others.
        self._allowed = [rounding + (MARGIN * moved if moved < float("inf") else 0) for moved in sensitivities]

    def disagreement(self, plan: Plan) -> str | None:
        results = plan(self._inputs, poisoned)
        for name, got, want, allowed in zip(plan.names, results, self._expected, self._allowed, strict=True):
            if not (error := distance(got, want)) <= allowed:
                what = describe_result(name)
                return f"{what} differs from the default's by {error:.1e}, where rounding explains {allowed:.1e}"
        return None
