"""Puts back what a call of a model changes."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .. import private


def is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_meta


def contents(container: Any) -> list[Any]:
    """A dictionary's keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def refill(container: Any, before: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(before) // 2
        container.update(dict(zip(before[:half], before[half:], strict=True)))
    elif isinstance(container, list):
        container.extend(before)
    else:
        container.update(before)


def containers_of(module: nn.Module) -> list[Any]:
    """Its attributes, and the registries, lists and sets among them."""
    found = [module.__dict__, *(value for value in module.__dict__.values() if isinstance(value, dict | list | set))]
    # FSDP swaps parameters in and out, and keeps its own record of which are in.
    parameters = private.parameter_registry(module)
    sharded = any(not (value is None or is_plain(value) or is_lazy(value)) for value in parameters.values())
    return [container for container in found if not (sharded and container is parameters)]


@contextlib.contextmanager
def modules_restored(modules: list[nn.Module]) -> Iterator[None]:
    """Their classes and attributes. Lazy ones are given other parameters to initialize meanwhile."""
    kinds = [(module, type(module)) for module in modules]
    saved = [(container, contents(container)) for module in modules for container in containers_of(module)]
    registries = [*map(private.parameter_registry, modules), *map(private.buffer_registry, modules)]
    for registry in registries:
        for name, tensor in registry.items():
            if is_lazy(tensor):
                kind_of_lazy: Any = type(tensor)
                registry[name] = kind_of_lazy(tensor.requires_grad, tensor.device, tensor.dtype)
    try:
        yield
    finally:
        for module, kind in kinds:
            module.__class__ = kind
        for container, before in saved:
            if list(map(id, contents(container))) != list(map(id, before)):
                refill(container, before)


@contextlib.contextmanager
def values_restored(tensors: Iterable[Tensor]) -> Iterator[None]:
    """The copies are on the host, so that putting them back needs no memory of a GPU that has run out."""
    saved = [(tensor, tensor.data, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, memory, before in saved:
            with torch.inference_mode(memory.is_inference()):
                if not torch.equal(memory.cpu(), before):
                    memory.copy_(before)
                if tensor.data_ptr() != memory.data_ptr():
                    tensor.data = memory


@contextlib.contextmanager
def generators_restored(gpus: Iterable[torch.device]) -> Iterator[None]:
    pythons = random.getstate()
    numpys = np.random.get_state()
    try:
        with torch.random.fork_rng(list(gpus)):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


@contextlib.contextmanager
def state_restored(model: nn.Module, inputs: Iterable[Any]) -> Iterator[None]:
    """The model's attributes and tensors, the inputs, and the random generators."""
    modules = list(model.modules())
    held = [value for module in modules for container in containers_of(module) for value in contents(container)]
    tensors = {id(value): value for value in (*held, *inputs) if is_plain(value)}.values()
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    with modules_restored(modules), values_restored(tensors), generators_restored(gpus):
        yield
