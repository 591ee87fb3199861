"""Translates fusable runs that follow one another into a chain of steps."""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..ops.cache import ProgramCache
from ..ops.program import Signature, SignatureCache
from ..ops.steps import Average, Block, Conv, Layer, MaxPool, Norm, Step
from .known import AVERAGE_POOL, CONV, MAX_POOL, NORM, RELU
from .reader import Reader
from .runs import Part, Run, geometry
from .taps import TappedRun


class Chain:
    """`steps` name their tensors by slot, and `tensors` fetches those afresh for every call."""

    programs = ProgramCache()  # until the memo gives it its own

    def __init__(self, runs: list[Run], reader: Reader) -> None:
        self.runs = runs
        self._owners: list[Any] = []
        self._keys: list[str] = []
        self._momentum_owners: list[Any] = []
        self._bare_counters: list[tuple[Any, str]] = []
        self._norms = 0
        self._norm: Norm | None = None  # with `_relu`, what the next step applies first
        self._relu = False
        self._tapped = False
        #: The names of the feature maps among its outputs, which end with its result if the last run is tapped.
        self.map_names = [run.map_name for run in runs if isinstance(run, TappedRun)]
        steps: list[Step] = []
        for number, run in enumerate(runs):
            if run.layers is None:
                steps += self._steps(number, run.parts, reader)
                self._tapped = isinstance(run, TappedRun) and number + 1 < len(runs)
                continue
            steps += self._flush(number - 1)
            layers = [
                Layer(
                    tuple(self._steps(number, layer.parts, reader)),
                    float(layer.dropout),
                    layer.drops_channels,
                    layer.recompute,
                )
                for layer in run.layers
            ]
            steps.append(Block(number, tuple(layers)))
        self.steps = (*steps, *self._flush(len(runs) - 1))
        self.signature_cache = SignatureCache(self.steps, range(len(self._keys)))
        self.recomputes = any(layer.recompute for run in runs for layer in run.layers or ())

    def tensors(self) -> list[Tensor]:
        return list(map(dict.get, self._owners, self._keys))  # type: ignore[arg-type]

    def fetch(self) -> tuple[list[Tensor], Signature | None]:
        """The tensors, and their signature if they are described as on the last call."""
        tensors = self.tensors()
        if is_dynamo_compiling():
            return tensors, None
        return tensors, self.signature_cache.remembered(tensors)

    def momenta(self) -> list[Any]:
        """Of the norms that update their statistics. They are no part of the steps, since schedules change them."""
        return [owner["momentum"] for owner in self._momentum_owners]

    def count_batch(self) -> None:
        """A norm whose mean and variance were set to None may still count batches."""
        for owner, key in self._bare_counters:
            if owner[key] is not None:
                owner[key].add_(1)

    def _slot(self, module: nn.Module, name: str, reader: Reader) -> Any:
        if reader.tensor(module, name) is None:
            return None
        owner, key = reader.source(module, name)
        self._owners.append(owner)
        self._keys.append(key)
        return len(self._keys) - 1

    def _activation(self) -> tuple[Norm | None, bool, bool]:
        activation = (self._norm, self._relu, self._tapped)
        self._norm = None
        self._relu = False
        self._tapped = False
        return activation

    def _flush(self, run: int) -> list[Any]:
        return [Average(run, *self._activation(), 1)] if self._norm is not None or self._relu else []

    def _steps(self, run: int, parts: list[Part], reader: Reader) -> list[Any]:
        if len(parts) == 4 and parts[3].role == AVERAGE_POOL and geometry(parts[2].module, reader)[0] == 1:
            # Averaging commutes with a 1x1 convolution, which then has a quarter of the work.
            parts = [parts[0], parts[1], parts[3], parts[2]]
        steps = []
        for part in parts:
            module = part.module
            if part.role == NORM:
                steps += self._flush(run)
                self._norm = self._read_norm(module, reader)
            elif part.role == RELU:
                self._relu = True
            elif part.role == CONV:
                weight = self._slot(module, "weight", reader)
                bias = self._slot(module, "bias", reader)
                size, stride, _ = geometry(module, reader)
                steps.append(Conv(run, *self._activation(), weight, bias, size, stride))
            elif part.role == MAX_POOL:
                steps.append(MaxPool(run, *self._activation(), geometry(module, reader)[0]))
            else:
                steps.append(Average(run, *self._activation(), 2 if part.role == AVERAGE_POOL else 0))
        return steps

    def _read_norm(self, module: nn.Module, reader: Reader) -> Norm:
        training = bool(reader.get(module, "training"))
        has_statistics = reader.tensor(module, "running_mean") is not None
        counts = training and bool(reader.get(module, "track_running_stats"))
        tracks = counts and has_statistics
        uses_statistics = tracks or (has_statistics and not training)
        if tracks:
            self._momentum_owners.append(reader.source(module, "momentum")[0])
        elif counts and reader.tensor(module, "num_batches_tracked") is not None:
            self._bare_counters.append(reader.source(module, "num_batches_tracked"))
        self._norms += 1
        return Norm(
            self._norms - 1,
            self._slot(module, "weight", reader),
            self._slot(module, "bias", reader),
            self._slot(module, "running_mean", reader) if uses_statistics else None,
            self._slot(module, "running_var", reader) if uses_statistics else None,
            self._slot(module, "num_batches_tracked", reader) if tracks else None,
            reader.setting(module, "eps"),
            training or not has_statistics,
        )
