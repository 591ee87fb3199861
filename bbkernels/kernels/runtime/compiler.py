"""Compiles recorded launches, for any chip, with or without a GPU at hand."""

import functools
import math
import os
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability
from triton.compiler import ASTSource, CompiledKernel

from ..chip import Chip
from .recording import Aligned, Launch, Long, Recording, View, map_leaves

POINTERS = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.uint8: "*u8",
    torch.int64: "*i64",
}
# Tiles reach past a tensor's end before they are masked, so stay well clear of 2**31.
LARGEST_32_BIT_SPAN = 2**31 - 2**24


@dataclass(frozen=True, eq=False)
class Kind:
    """What a kernel is told of one argument. Equal kinds are one object, which makes them quick to look up."""

    type: str
    factor: int | None = None  # that divides the integer or the address
    constant: Any = None


kind = functools.lru_cache(maxsize=None, typed=True)(Kind)


@dataclass(frozen=True)
class Variant:
    """Everything that a kernel's machine code depends on."""

    kernel: Any
    kinds: tuple[Any, ...]  # nested as the arguments are
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stages: int
    capability: int


_compiled: dict[Variant, CompiledKernel] = {}
_parsing = threading.Lock()


class Source(ASTSource):
    """Lets one thread at a time through the steps in which Triton calls `ast.parse`.

    Before Python 3.11.8 and 3.12.2 two such calls at once can raise SystemError (cpython#106905).
    These steps hold the GIL anyway, so little is lost.
    """

    def hash(self) -> Any:
        with _parsing:
            return super().hash()

    def make_ir(self, *arguments: Any, **keywords: Any) -> Any:
        with _parsing:
            return super().make_ir(*arguments, **keywords)


class TooLarge(RuntimeError):
    """The compiled kernels of `launches` need more than the chip has."""

    def __init__(self, message: str, launches: Sequence[Launch]) -> None:
        super().__init__(message)
        self.launches = launches


def is_constant(value: Any) -> bool:
    return value is None or isinstance(value, tl.constexpr)


def variant_of(launch: Launch, capability: int) -> Variant:
    large = any(view.layout.span > LARGEST_32_BIT_SPAN for view in launch.views)

    def kind_of(value: Any) -> Kind:
        if isinstance(value, View):
            return kind(POINTERS[value.layout.dtype], max(value.alignment, value.layout.dtype.itemsize))
        if isinstance(value, Aligned):
            return kind("i64" if large else "i32", math.gcd(value, 8))
        if is_constant(value):
            return kind("constexpr", None, getattr(value, "value", None))
        return kind("fp32" if isinstance(value, float) else "i64" if isinstance(value, Long) else "i32")

    # A plain tuple of values lists jobs, whose every mix of alignments would be another variant.
    kinds = [
        tuple([kind(job.type) for job in argument])
        if type(argument) is tuple and type(argument[0]) is Kind
        else argument
        for argument in map_leaves(kind_of, launch.arguments)
    ]
    constants = tuple(launch.constants.items())
    return Variant(launch.kernel, tuple(kinds), constants, launch.warps, launch.stages, capability)


def by_path(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Kind]]:
    if isinstance(tree, tuple):
        for index, branch in enumerate(tree):
            yield from by_path(branch, (*path, index))
    else:
        yield path, tree


@functools.cache
def triton_knows(capability: int) -> bool:
    """Asked first, since for a chip that it does not know LLVM can abort the whole process."""
    usage = subprocess.run([get_ptxas(capability).path, "--help"], capture_output=True, text=True, check=True).stdout
    return f"'{sm_arch_from_capability(capability)}'" in usage


def build(variant: Variant) -> CompiledKernel:
    if not triton_knows(variant.capability):
        raise RuntimeError(f"Triton {triton.__version__} does not know sm_{variant.capability}; a later one may")
    names, kinds = variant.kernel.arg_names, dict(by_path(variant.kinds))
    types = map_leaves(lambda leaf: leaf.type, variant.kinds)
    signature = dict.fromkeys(names, "constexpr") | dict(zip(names, types, strict=False))
    constants = {path: leaf.constant for path, leaf in kinds.items() if leaf.type == "constexpr"}
    hints = {path: [["tt.divisibility", leaf.factor]] for path, leaf in kinds.items() if leaf.factor}
    options = {"num_warps": variant.warps, "num_stages": variant.stages, "launch_pdl": variant.capability >= 90}
    source = Source(variant.kernel, signature, dict(variant.constants) | constants, hints)
    return triton.compile(source, GPUTarget("cuda", variant.capability, 32), options)


def why_too_large(kernel: CompiledKernel, chip: Chip) -> str | None:
    for needed, limit, resource in (
        (kernel.metadata.shared, chip.shared_memory, "bytes of shared memory"),
        (kernel.metadata.tmem_size or 0, chip.tensor_memory, "columns of tensor memory"),
    ):
        if needed > limit:
            return f"The kernel {kernel.name} needs {needed} {resource}, and this sm_{chip.capability} has {limit}"
    return None


def _pool() -> ThreadPoolExecutor:
    """Triton's compiler releases the GIL, so threads help."""
    return ThreadPoolExecutor(min(16, os.cpu_count() or 1))


def _missing(variants: Iterable[Variant]) -> list[Variant]:
    return list(dict.fromkeys(variant for variant in variants if variant not in _compiled))


def _compile(variant: Variant) -> None:
    _compiled[variant] = build(variant)


def compile_ahead(recordings: Sequence[Recording], chip: Chip, deadline: float) -> None:
    """As much as can be started before `deadline`, a time of `time.monotonic`. `compile_all` will raise any error."""
    launches = [work for recording in recordings for work in recording.work if isinstance(work, Launch)]
    missing = _missing(variant_of(launch, chip.capability) for launch in launches if not launch.is_native)
    pool = _pool()
    try:
        wait([pool.submit(_compile, variant) for variant in missing], max(0, deadline - time.monotonic()))
    finally:
        pool.shutdown(cancel_futures=True)


def compile_all(launches: Sequence[Launch], chip: Chip) -> list[CompiledKernel]:
    """One compiled kernel for each launch, or TooLarge."""
    variants = [variant_of(launch, chip.capability) for launch in launches]
    if missing := _missing(variants):
        _compile(missing[0])  # alone, since it fills caches that every thread would otherwise fill at once
        with _pool() as pool:
            list(pool.map(_compile, missing[1:]))
    kernels = [_compiled[variant] for variant in variants]
    reasons = {kernel: reason for kernel in set(kernels) if (reason := why_too_large(kernel, chip))}
    if reasons:
        too_large = [launch for launch, kernel in zip(launches, kernels, strict=True) if kernel in reasons]
        raise TooLarge(min(reasons.values()), too_large)
    return kernels
