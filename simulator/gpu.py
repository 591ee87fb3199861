"""The simulated GPU, as bbkernels' plans see it."""

import contextlib
import importlib.util
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor

from bbkernels.kernels.runtime.compiler import compile_all
from bbkernels.kernels.runtime.gpu import Gpu
from bbkernels.kernels.runtime.recording import Launch
from bbkernels.mode import current_mode

from .build import build
from .clock import seconds_of
from .counted import Counted, Resources
from .library_calls import OperatorCounter, call_and_count
from .resources import resources_in_cubin, resources_in_file
from .settings import Settings

_machine_lock = threading.Lock()


def load_module(name: str, library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"simulator.{name}", library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class SimulatedGpu(Gpu):
    """A process has one, since the machine's state is global."""

    def __init__(self, settings: Settings, library: Path) -> None:
        super().__init__(settings.name, 0, settings.chip, load_module("_C", library))
        self.library, self.machine = library, load_module("_machine", library)
        self.machine.seed(settings.seed)
        self.machine.set_shared_memory(self.chip.shared_memory)
        self._native_resources = resources_in_file(library)
        for entry, resources in self._native_resources.items():
            self.machine.set_registers(entry, resources.registers)
        self._counted: list[Counted] | None = None

    @contextlib.contextmanager
    def counting(self) -> Iterator[list[Counted]]:
        """Collects all the work that is done meanwhile, in order."""
        self._counted = []
        try:
            yield self._counted
        finally:
            self._counted = None

    def run(self, plan: Any, tensors: Sequence[Tensor]) -> list[tuple[str, dict[str, int]]]:
        """Runs a plan, which may touch only the storages of `tensors`. Returns each launch's entry and counts."""
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
        with _machine_lock:
            self.machine.allow(list(storages.items()))
            try:
                plan.run([tensor.data_ptr() for tensor in tensors], 0)
            finally:
                finished: list[tuple[str, dict[str, int]]] = self.machine.take_finished_launches()
        return finished

    def binary(self, kernel: Any) -> str:
        return str(kernel.asm["ptx"])

    def runner(self, plan: Any, launches: Sequence[Launch]) -> Callable[[list[Tensor]], None]:
        def run(tensors: list[Tensor]) -> None:
            finished = self.run(plan, tensors)
            if self._counted is not None:
                for launch, (entry, counts) in zip(launches, finished, strict=True):
                    self._counted.append(Counted(launch.name, counts, self._resources(launch)[entry]))

        return run

    def caller(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def call(*arguments: Any) -> Tensor:
            if self._counted is None:
                return function(*arguments)
            result, counts = call_and_count(function, *arguments)
            self._counted.append(Counted(function.__name__, counts, None))
            return result

        return call

    def seconds(self, step: Callable[[], Any], at_least: float = 0) -> float:
        """By the clock of counts. PyTorch's own operators are charged only where they do all the work."""
        with self.counting() as work, OperatorCounter(work) if current_mode() == "off" else contextlib.nullcontext():
            step()
        return seconds_of(work, self.chip.processors)

    def _resources(self, launch: Launch) -> dict[str, Resources]:
        if launch.is_native:
            return self._native_resources
        return resources_in_cubin(compile_all([launch], self.chip)[0].kernel)


def from_environment() -> SimulatedGpu:
    """bbkernels calls this under `Settings.environment()`."""
    return SimulatedGpu(Settings.from_environment(), build())
