"""Reads modules. These are plain reads, which torch.compile can trace and guard by itself."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ..kernels.collectives import Ranks
from ..private import CHILD_REGISTRY, HOOK_REGISTRIES, has_global_hooks
from .known import known
from .stock import why_not_stock

Children = list[tuple[str, nn.Module]]
#: What `Reader.setting` gives for a value that can change unseen, such as a tensor or a list.
MUTABLE = "a mutable value"


def default_group() -> Any:
    """None until the process has joined one."""
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


class Reader:
    def kind(self, module: nn.Module) -> type:
        return type(module)

    def get(self, module: nn.Module, name: str) -> Any:
        return getattr(module, name, None)

    def setting(self, module: nn.Module, name: str) -> Any:
        """An attribute as Python's own numbers, strings and tuples, or else MUTABLE."""
        value = self.get(module, name)
        return tuple([self._plain(item) for item in value]) if isinstance(value, tuple) else self._plain(value)

    def _plain(self, value: Any) -> Any:
        return value if value is None or type(value) in (int, float, bool, str) else MUTABLE

    def has_own(self, module: nn.Module, name: str) -> bool:
        return name in module.__dict__

    def overridden(self, module: nn.Module) -> str | None:
        """A method that the instance has replaced."""
        for name in known(type(module)).methods:
            # Dynamo guards the instance against a later replacement only where the method is looked up.
            if getattr(module, name, None) is not None and self.has_own(module, name):
                return name
        return None

    def hooked(self, module: nn.Module) -> bool:
        for name in HOOK_REGISTRIES:
            if len(getattr(module, name)) > 0:
                return True
        return has_global_hooks()

    def why_not_stock(self, module: nn.Module) -> str | None:
        return why_not_stock(type(module))

    def ranks(self, module: nn.Module) -> Ranks | None:
        """Those with which a SyncBatchNorm shares its statistics in training, if there are others."""
        world = default_group()
        group = self.get(module, "process_group") or world
        count = 0 if world is None else dist.get_world_size(group)
        return Ranks(group.group_name, count) if count > 1 else None

    def children(self, module: nn.Module) -> Children:
        return list(self.get(module, CHILD_REGISTRY).items())

    def tensor(self, module: nn.Module, name: str) -> Tensor | None:
        return getattr(module, name, None)

    def source(self, module: nn.Module, name: str) -> tuple[Any, str]:
        """A mapping and a key that give the attribute, whatever its value is by then."""
        return {name: getattr(module, name)}, name
