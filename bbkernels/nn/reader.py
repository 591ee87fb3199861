"""Reads modules, and remembers what it read so that one quick pass can tell if any of it changed."""

from operator import is_
from typing import Any

from torch import Tensor, nn

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
Children = list[tuple[str, nn.Module]]


def has_global_hooks() -> bool:
    state = nn.modules.module
    return bool(
        state._global_forward_pre_hooks
        or state._global_forward_hooks
        or state._global_backward_pre_hooks
        or state._global_backward_hooks
    )


class Reader:
    """Plain reads, which torch.compile can trace and guard by itself."""

    def kind(self, module: nn.Module) -> type:
        return type(module)

    def get(self, module: nn.Module, name: str) -> Any:
        return getattr(module, name, None)

    def overridden(self, module: nn.Module) -> bool:
        return "forward" in module.__dict__

    def hooked(self, module: nn.Module) -> bool:
        return any(len(self.get(module, name)) > 0 for name in HOOKS) or has_global_hooks()

    def children(self, module: nn.Module) -> Children:
        return list(self.get(module, "_modules").items())

    def tensor(self, module: nn.Module, name: str) -> Tensor | None:
        return getattr(module, name, None)

    def source(self, module: nn.Module, name: str) -> tuple[Any, str]:
        """A mapping and a key that give the tensor, whichever tensor it is by then."""
        return {name: getattr(module, name)}, name


class Watcher(Reader):
    def __init__(self) -> None:
        self._owners: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._values: list[Any] = []
        self._kinds: dict[nn.Module, type] = {}
        self._hooks: tuple[list[Any], list[Any]] = ([], [])  # empty ones, and the others
        self._families: list[dict[str, Any]] = []
        self._members: list[tuple[Any, ...]] = []
        self._global_hooks = has_global_hooks()
        self._seen: set[tuple[int, str]] = set()

    def unchanged(self) -> bool:
        return (
            all(map(is_, map(dict.get, self._owners, self._keys), self._values))
            and all(map(is_, map(type, self._kinds), self._kinds.values()))
            and not any(self._hooks[0])
            and all(self._hooks[1])
            and [tuple(family.values()) for family in self._families] == self._members
            and has_global_hooks() == self._global_hooks
        )

    def _watch(self, owner: dict[str, Any], key: str) -> Any:
        if (id(owner), key) not in self._seen:
            self._seen.add((id(owner), key))
            self._owners.append(owner)
            self._keys.append(key)
            self._values.append(owner.get(key))
        return owner.get(key)

    def kind(self, module: nn.Module) -> type:
        return self._kinds.setdefault(module, type(module))

    def get(self, module: nn.Module, name: str) -> Any:
        self._watch(module.__dict__, name)
        return super().get(module, name)

    def overridden(self, module: nn.Module) -> bool:
        return self._watch(module.__dict__, "forward") is not None

    def hooked(self, module: nn.Module) -> bool:
        for hooks in (self.get(module, name) for name in HOOKS):
            self._hooks[bool(hooks)].append(hooks)
        return super().hooked(module)

    def children(self, module: nn.Module) -> Children:
        self._families.append(module._modules)
        self._members.append(tuple(module._modules.values()))
        return super().children(module)

    def tensor(self, module: nn.Module, name: str) -> Tensor | None:
        owner, _ = self.source(module, name)
        tensor: Tensor | None = owner.get(name)
        return self._watch(owner, name) if tensor is None else tensor

    def source(self, module: nn.Module, name: str) -> tuple[Any, str]:
        # DataParallel and FSDP leave weights as plain attributes.
        for registry in ("_parameters", "_buffers"):
            if name in module.__dict__[registry] and name not in module.__dict__:
                return self._watch(module.__dict__, registry), name
        return module.__dict__, name
