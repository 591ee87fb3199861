"""Three ways to issue a list of launches: from C++, from Python, and in Triton's interpreter.

Each takes `place`, which gives a view's position in the call's list of tensors and its byte offset.
"""

import copy
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..chip import Chip
from .compiler import compile_all, is_constant
from .gpu import Gpu, gpu_of
from .recording import Launch, View, map_leaves

Place = Callable[[View], tuple[int, int]]
Launcher = Callable[[list[Tensor]], None]
Template = tuple[tuple[Any, ...], tuple[tuple[int, int, int], ...], tuple[tuple[int, Any], ...]]

SCRATCH = [(-1, 0)] * 2  # Triton appends two pointers, which our kernels never use
_interpreter_lock = threading.Lock()  # the interpreter keeps its state in globals


def plain(value: Any) -> Any:
    """An argument without the type that it has for the compiler's sake."""
    value = getattr(value, "value", value)  # a constexpr
    return int(value) if isinstance(value, int) else value


def in_interpreter(launches: Sequence[Launch], place: Place) -> Launcher:
    def run(tensors: list[Tensor]) -> None:
        def bind(value: Any) -> Any:
            if isinstance(value, View):
                position, offset = place(value)
                return value.within(tensors[position], offset)
            return plain(value)

        with _interpreter_lock, np.errstate(all="ignore"):
            for launch in launches:
                launch.kernel[launch.grid](*map_leaves(bind, launch.arguments), **launch.constants)

    return run


@functools.cache
def _copy_for(compiled: Any, device: torch.device) -> Any:
    """Triton loads a compiled kernel onto the first device that runs it."""
    return copy.copy(compiled)


def _template(tree: tuple[Any, ...], place: Place) -> Template:
    """Arguments that lack only their addresses: the fixed values, the views' places, and the inner tuples.

    Many plans are kept, so it is all plain tuples of numbers, which the garbage collector skips.
    """
    branches = list(enumerate(tree))
    return (
        tuple([None if isinstance(branch, (View, tuple)) else plain(branch) for branch in tree]),
        tuple([(index, *place(branch)) for index, branch in branches if isinstance(branch, View)]),
        tuple([(index, _template(branch, place)) for index, branch in branches if isinstance(branch, tuple)]),
    )


def _fill(template: Template, pointers: list[int]) -> tuple[Any, ...]:
    fixed, views, inner = template
    values = list(fixed)
    for index, position, offset in views:
        values[index] = pointers[position] + offset
    for index, branch in inner:
        values[index] = _fill(branch, pointers)
    return tuple(values)


def from_python(launches: Sequence[Launch], place: Place, chip: Chip, device: torch.device) -> Launcher:
    prepared = [
        (
            _copy_for(kernel, device)[(*launch.grid, 1)],
            _template((*launch.arguments, *launch.constants.values()), place),
        )
        for kernel, launch in zip(compile_all(launches, chip), launches, strict=True)
    ]

    def run(tensors: list[Tensor]) -> None:
        pointers, stream = list(map(Tensor.data_ptr, tensors)), torch.cuda.current_stream(device).cuda_stream
        for runner, template in prepared:
            runner(*_fill(template, pointers), stream=stream)

    return run


@functools.cache
def _load(compiled: Any, gpu: Gpu) -> int:
    assert gpu.extension is not None
    handle: int = gpu.extension.load_kernel(gpu.binary(compiled), compiled.name, compiled.metadata.shared, gpu.index)
    return handle


def _slots(values: Sequence[Any], place: Place) -> list[tuple[int, int]]:
    """Each argument as a position among the tensors, or -1, and 64 bits to add to that pointer."""
    slots = []
    for value in values:
        if isinstance(value, View):
            slots.append(place(value))
        elif isinstance(value, float):
            slots.append((-1, int.from_bytes(struct.pack("<f", value), "little")))
        else:
            slots.append((-1, int(value or 0)))
    return slots


def triton_slots(launch: Launch, place: Place) -> list[tuple[int, int]]:
    return _slots([leaf for leaf in launch.leaves if not is_constant(leaf)], place) + SCRATCH


def native_slots(launch: Launch, place: Place, names: Sequence[str]) -> list[tuple[int, int]]:
    """In the order of `names`, which are the fields of the kernel's struct."""
    if differing := set(names).symmetric_difference(launch.names):
        raise TypeError(
            f"The extension and the package disagree about {launch.name}'s arguments {sorted(differing)}; "
            "reinstall bbkernels"
        )
    return _slots([launch.argument(name) for name in names], place)


def _in_plan(launches: Sequence[Launch], place: Place, chip: Chip, gpu: Gpu) -> Any:
    """The extension's plan of the launches, or None if a Triton kernel takes unforeseen arguments."""
    assert gpu.extension is not None
    kernels = iter(compile_all([launch for launch in launches if not launch.is_native], chip))
    plan = gpu.extension.Plan(gpu.index)
    for launch in launches:
        if launch.is_native:
            plan.add_native(launch.kernel, native_slots(launch, place, gpu.extension.argument_names(launch.kernel)))
            continue
        kernel = next(kernels)
        shape = (*launch.grid, 32 * kernel.metadata.num_warps, kernel.metadata.shared)
        if not plan.add_compiled(_load(kernel, gpu), *shape, kernel.metadata.launch_pdl, triton_slots(launch, place)):
            return None
    return plan


def launcher_for(launches: Sequence[Launch], place: Place, chip: Chip, device: torch.device) -> Launcher:
    if chip.interpreted:
        return in_interpreter(launches, place)
    gpu = gpu_of(device)
    if gpu is None or gpu.extension is None:
        return from_python(launches, place, chip, device)
    if (plan := _in_plan(launches, place, chip, gpu)) is not None:
        return gpu.runner(plan, launches)
    each = [(launcher_for if one.is_native else from_python)([one], place, chip, device) for one in launches]

    def run(tensors: list[Tensor]) -> None:
        for launcher in each:
            launcher(tensors)

    return run
