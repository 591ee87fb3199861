"""Translates fusable runs that follow one another into a chain of steps."""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..kernels.geometry import ONE_PIXEL, Geometry, Window
from ..ops.cache import ProgramCache
from ..ops.program import Signature, SignatureCache
from ..ops.steps import Average, Block, Conv, Layer, MaxPool, Norm, Step, units
from .known import AVERAGE_POOL, FROZEN, MAX_POOL, NORM, RELU, SYNCHRONIZED, known
from .reader import Reader
from .runs import Part, Run
from .taps import TappedRun


def commute(conv: Any, average: Any) -> bool:
    """Whether a transition may average first, which leaves its convolution a fraction of the work."""
    shrinks = max(average.stride) > 1
    return bool(conv.is_pointwise and shrinks and not average.counts_padding)  # which would scale a bias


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
        #: The numbers of spatial axes that its layers take. More than one is the user's mistake.
        self.spatial_dims: list[int] = []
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
        norms = [unit.norm for unit in units(*self.steps) if unit.norm is not None]
        self.synchronized = any(norm.ranks is not None for norm in norms)
        self.has_frozen_norms = any(norm.frozen for norm in norms)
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
        return [Average(run, *self._activation(), ONE_PIXEL)] if self._norm is not None or self._relu else []

    def _steps(self, run: int, parts: list[Part], reader: Reader) -> list[Any]:
        if len(parts) == 4 and parts[3].role == AVERAGE_POOL and commute(parts[2].form, parts[3].form):
            parts = [parts[0], parts[1], parts[3], parts[2]]
        steps = []
        for part in parts:
            module, form = part.module, part.form
            if part.rank is not None and part.rank not in self.spatial_dims:
                self.spatial_dims.append(part.rank)
            if part.role == NORM:
                steps += self._flush(run)
                self._norm = self._read_norm(module, reader)
            elif part.role == RELU:
                self._relu = True
            elif isinstance(form, Geometry):
                weight = self._slot(module, "weight", reader)
                bias = self._slot(module, "bias", reader)
                steps.append(Conv(run, *self._activation(), weight, bias, form))
            elif isinstance(form, Window):
                steps.append((MaxPool if part.role == MAX_POOL else Average)(run, *self._activation(), form))
        return steps

    def _read_norm(self, module: nn.Module, reader: Reader) -> Norm:
        variant = known(type(module)).variant
        training = variant != FROZEN and bool(reader.get(module, "training"))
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
            reader.ranks(module) if training and variant == SYNCHRONIZED else None,
            variant == FROZEN,
        )
