"""Remembers what was read of modules, so that one quick pass can tell whether any of it has changed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from operator import contains, getitem, is_
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..kernels.collectives import Ranks
from ..private import HOOK_REGISTRIES, TENSOR_REGISTRIES, child_registry, has_global_hooks
from .reader import Children, Reader, default_group
from .stock import Verdicts, current_verdicts


@dataclass
class Reads:
    """What was read of one module. A dictionary is the module's own, or a registry of its tensors."""

    present: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = field(default_factory=dict)
    absent: dict[tuple[int, str], tuple[dict[str, Any], str]] = field(default_factory=dict)
    kind: list[tuple[nn.Module, type]] = field(default_factory=list)
    hooks: list[tuple[dict[str, Any], str, bool]] = field(default_factory=list)  # each registry, and if it had any
    world: list[Any] = field(default_factory=list)  # the default process group, if that mattered
    family: list[tuple[dict[str, Any], Children]] = field(default_factory=list)


def columns(rows: Iterable[tuple[Any, ...]], count: int) -> list[tuple[Any, ...]]:
    return list(zip(*rows, strict=True)) or [()] * count


class Snapshot:
    """The reads of some modules. It is checked on every call, so it keeps them in columns for `map`.

    Everything is compared by identity, since a module may define `==` as it likes.
    """

    def __init__(self, modules: list[Reads], global_hooks: bool, verdicts: Verdicts) -> None:
        self._global_hooks = global_hooks
        self._verdicts = verdicts
        self._owners, self._keys, self._values = columns((row for one in modules for row in one.present.values()), 3)
        self._lacking, self._absent_keys = columns((row for one in modules for row in one.absent.values()), 2)
        self._instances, self._kinds = columns((row for one in modules for row in one.kind), 2)
        hooks = [row for one in modules for row in one.hooks]
        self._unhooked, self._empty_hooks = columns(((state, name) for state, name, had_any in hooks if not had_any), 2)
        self._hooked, self._other_hooks = columns(((state, name) for state, name, had_any in hooks if had_any), 2)
        self._families, members = columns((row for one in modules for row in one.family), 2)
        self._world = [group for one in modules for group in one.world][:1]
        self._live_children = [family.values() for family in self._families]
        self._sizes = list(map(len, members))
        self._names = [name for children in members for name, _ in children]
        self._children = [child for children in members for _, child in children]

    def unchanged(self) -> bool:
        try:
            return (
                all(map(is_, map(getitem, self._owners, self._keys), self._values))
                and not any(map(contains, self._lacking, self._absent_keys))
                and all(map(is_, map(type, self._instances), self._kinds))
                and not any(map(getitem, self._unhooked, self._empty_hooks))
                and (not self._hooked or all(map(getitem, self._hooked, self._other_hooks)))
                and (not self._families or self._same_children())
                and (not self._world or self._world[0] is default_group())
                and has_global_hooks() == self._global_hooks
                and current_verdicts() is self._verdicts
            )
        except KeyError:  # an attribute has been deleted
            return False

    def _same_children(self) -> bool:
        return (
            list(map(len, self._families)) == self._sizes
            and list(chain.from_iterable(self._families)) == self._names
            and all(map(is_, chain.from_iterable(self._live_children), self._children))
        )


class Watcher(Reader):
    def __init__(self) -> None:
        self._reads: dict[int, Reads] = defaultdict(Reads)  # by the module's id
        self._global_hooks = has_global_hooks()
        self._verdicts = current_verdicts()

    def snapshot(self, left_out: set[int]) -> Snapshot:
        """Of all that was read, except of the modules with those ids."""
        kept = [reads for module, reads in self._reads.items() if module not in left_out]
        return Snapshot(kept, self._global_hooks, self._verdicts)

    def _watch(self, module: nn.Module, owner: dict[str, Any], key: str) -> Any:
        reads = self._reads[id(module)]
        if key in owner:
            reads.present[id(owner), key] = owner, key, owner[key]
        else:
            reads.absent[id(owner), key] = owner, key
        return owner.get(key)

    def kind(self, module: nn.Module) -> type:
        self._reads[id(module)].kind = [(module, type(module))]
        return type(module)

    def get(self, module: nn.Module, name: str) -> Any:
        self._watch(module, module.__dict__, name)
        return super().get(module, name)

    def _plain(self, value: Any) -> Any:
        # Dynamo takes NumPy's scalars for tensors, so only here can they count as numbers.
        return super()._plain(value.item() if isinstance(value, np.generic) else value)

    def has_own(self, module: nn.Module, name: str) -> bool:
        self._watch(module, module.__dict__, name)
        return super().has_own(module, name)

    def hooked(self, module: nn.Module) -> bool:
        state = module.__dict__
        hooks = [(state, name, bool(state[name])) for name in HOOK_REGISTRIES]
        self._reads[id(module)].hooks = hooks
        return any(had_any for _, _, had_any in hooks) or has_global_hooks()

    def ranks(self, module: nn.Module) -> Ranks | None:
        self._reads[id(module)].world = [default_group()]
        return super().ranks(module)

    def children(self, module: nn.Module) -> Children:
        children = super().children(module)
        self._reads[id(module)].family = [(child_registry(module), children)]
        return children

    def tensor(self, module: nn.Module, name: str) -> Tensor | None:
        """Only its absence is watched. Tensors themselves are fetched on every call."""
        owner, _ = self.source(module, name)
        tensor: Tensor | None = owner.get(name)
        return self._watch(module, owner, name) if tensor is None else tensor

    def source(self, module: nn.Module, name: str) -> tuple[Any, str]:
        # DataParallel and FSDP leave weights as plain attributes, which hide any registered one.
        for registry in TENSOR_REGISTRIES:
            if name in module.__dict__[registry] and not self.has_own(module, name):
                return self._watch(module, module.__dict__, registry), name
        return module.__dict__, name
