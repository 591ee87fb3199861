"""Compiles recorded launches, for any chip, with or without a GPU at hand."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from .recording import Aligned, Launch, Long, View, leaves, map_leaves, views

POINTERS = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.uint8: "*u8",
    torch.int64: "*i64",
}
# Tiles reach past a tensor's end before they are masked, so stay well clear of 2**31.
LARGEST_32_BIT_SPAN = 2**31 - 2**24


@dataclass(frozen=True)
class Variant:
    """Everything that a kernel's machine code depends on."""

    kernel: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[Any, Any], ...]
    factors: tuple[tuple[tuple[int, ...], int], ...]
    warps: int
    stages: int
    capability: int


_compiled: dict[Variant, CompiledKernel] = {}


def is_constant(value: Any) -> bool:
    return value is None or isinstance(value, tl.constexpr)


def variant_of(launch: Launch, capability: int) -> Variant:
    large = any(view.layout.span > LARGEST_32_BIT_SPAN for view in views(launch))

    def type_of(value: Any) -> str:
        if is_constant(value):
            return "constexpr"
        if isinstance(value, View):
            return POINTERS[value.layout.dtype]
        if isinstance(value, float):
            return "fp32"
        return "i64" if isinstance(value, Long) or (large and isinstance(value, Aligned)) else "i32"

    constants: list[tuple[Any, Any]] = list(launch.constants.items())
    factors = []
    for path, value in leaves(launch.arguments):
        if is_constant(value):
            constants.append((path, getattr(value, "value", None)))
        elif isinstance(value, Aligned):
            factors.append((path, (value | 8) & -(value | 8)))
        # A plain tuple lists jobs, whose every mix of alignments would be another variant.
        elif isinstance(value, View) and type(launch.arguments[path[0]]) is not tuple:
            factors.append((path, max(value.alignment, value.layout.dtype.itemsize)))
    types = map_leaves(type_of, launch.arguments)
    return Variant(launch.kernel, types, tuple(constants), tuple(factors), launch.warps, launch.stages, capability)


def build(variant: Variant) -> CompiledKernel:
    names = variant.kernel.arg_names
    signature = dict.fromkeys(names, "constexpr") | dict(zip(names, variant.types, strict=False))
    hints = {path: [["tt.divisibility", factor]] for path, factor in variant.factors}
    options = {"num_warps": variant.warps, "num_stages": variant.stages, "launch_pdl": variant.capability >= 90}
    source = ASTSource(variant.kernel, signature, dict(variant.constants), hints)
    return triton.compile(source, GPUTarget("cuda", variant.capability, 32), options)


def compile_all(launches: Sequence[Launch], capability: int) -> list[CompiledKernel]:
    """One compiled kernel for each launch. Triton's compiler releases the GIL, so threads help."""
    variants = [variant_of(launch, capability) for launch in launches]
    missing = list(dict.fromkeys(variant for variant in variants if variant not in _compiled))
    if missing:
        # The first alone, since it fills caches that every thread would otherwise fill at once.
        _compiled[missing[0]] = build(missing[0])
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            _compiled.update(zip(missing[1:], pool.map(build, missing[1:]), strict=True))
    return [_compiled[variant] for variant in variants]
